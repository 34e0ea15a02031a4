"""The smallest backend: memory and no kernels. Models run on it already, by fallback."""

from phisdk.plugin import Backend, Bytes, Device, hookimpl


class Memory(Device):
    """A bytearray stands for the handle that a driver would return."""

    def alloc(self, nbytes: int) -> bytearray:
        return bytearray(nbytes)

    def free(self, handle: bytearray) -> None:
        """Python frees a bytearray with its last reference."""

    def write(self, handle: bytearray, offset: int, host: Bytes) -> None:
        memoryview(handle)[offset : offset + len(host)] = host.data

    def read(self, handle: bytearray, offset: int, host: Bytes) -> None:
        host[:] = memoryview(handle)[offset : offset + len(host)]


@hookimpl
def phisdk_backends() -> list[Backend]:
    return [Backend("memory_only", Memory, api=1)]
