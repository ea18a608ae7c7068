"""RMM's resources. A pool tells its size, but only an adaptor counts what is in use."""

from types import SimpleNamespace

from cupy import cuda


class CudaMemoryResource:
    def allocate(self, nbytes):
        return cuda.driver_malloc(nbytes)


class _Adaptor:
    def __init__(self, upstream):
        self._upstream, self._used = upstream, 0

    def get_upstream(self):
        return self._upstream

    def _count(self, nbytes, memory=None):
        def free():
            self._used -= nbytes

        self._used += nbytes
        return memory, cuda.Memory(free)

    def allocate(self, nbytes):
        return self._count(nbytes, self._upstream.allocate(nbytes))


class PoolMemoryResource(_Adaptor):
    def __init__(self, upstream, initial_pool_size):
        super().__init__(upstream)
        self._size, self._slabs = initial_pool_size, [upstream.allocate(initial_pool_size)]

    def pool_size(self):
        return self._size

    def allocate(self, nbytes):
        if self._used + nbytes > self._size:
            self._slabs.append(self._upstream.allocate(nbytes))
            self._size += nbytes
        return self._count(nbytes)


class TrackingResourceAdaptor(_Adaptor):
    def get_allocated_bytes(self):
        return self._used


class StatisticsResourceAdaptor(_Adaptor):
    @property
    def allocation_counts(self):
        return SimpleNamespace(current_bytes=self._used)


_current = CudaMemoryResource()


def get_current_device_resource():
    return _current


def set_current_device_resource(resource):
    global _current
    _current = resource
