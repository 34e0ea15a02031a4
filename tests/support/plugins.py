"""A minimal device for tests that register their own backend."""

import numpy as np

from phisdk.plugin import Backend, Device, host_view


class Memory(Device):
    def alloc(self, nbytes):
        return np.full(nbytes, 0xFF, np.uint8)

    def free(self, handle):
        pass

    def write(self, handle, offset, host):
        handle[offset : offset + len(host)] = host

    def read(self, handle, offset, host):
        host[:] = handle[offset : offset + len(host)]


def toy(name="toy", device=Memory, **options):
    return Backend(name, device, **{"api": 1} | options)


def view(tensor):
    """What a kernel of a `Memory` device computes on."""
    return host_view(tensor.handle, tensor.meta, tensor.offset)
