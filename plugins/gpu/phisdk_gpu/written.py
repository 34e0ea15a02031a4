from phisdk.plugin import Backend


def register(backend: Backend) -> None:
    """No kernels yet: every op falls back."""
