"""Tools for bringing up a backend."""
