"""The CPU reference, on NumPy: the meaning of every op, and where fallback runs."""

from phisdk.plugin import ALL_DTYPES, Backend, HostDevice, hookimpl


def _load(backend: Backend) -> None:
    from phisdk_cpu import kernels

    kernels.register(backend)


backend = Backend("cpu", HostDevice, api=1, dtypes=ALL_DTYPES, load=_load)


@hookimpl
def phisdk_backends() -> list[Backend]:
    return [backend]
