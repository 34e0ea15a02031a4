"""A vendor whose device has a Triton backend. Here that is phisdk's own, on the host's memory."""

import numpy as np

from phisdk.plugin import REALS, Backend, Device, TritonDialect, TritonTarget, hookimpl


class Accelerator(Device):
    def alloc(self, nbytes):
        return np.empty(nbytes, np.uint8)

    def free(self, handle):
        pass

    def write(self, handle, offset, host):
        handle[offset : offset + len(host)] = host

    def read(self, handle, offset, host):
        host[:] = handle[offset : offset + len(host)]

    def address(self, handle):
        return handle.ctypes.data


def load(backend):
    from phisdk.triton import activate  # A real vendor would import its own Triton backend.

    activate()
    backend.generate(TritonDialect(Accelerator.address, lambda _: TritonTarget(processors=4)))


backend = Backend("vendor", Accelerator, api=1, dtypes=REALS, load=load)


@hookimpl
def phisdk_backends():
    return [backend]
