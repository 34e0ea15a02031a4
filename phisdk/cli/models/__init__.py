"""Loading a Hugging Face model for `phisdk run`. This needs the `models` extra."""
