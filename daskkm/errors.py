"""The errors and warnings that daskkm raises on purpose."""


class InputError(ValueError):
    """Bad data, parameters or usage. The message is one line that names the cause."""


class StoreError(InputError):
    """A store is damaged, or changed or vanished while in use. Reading it again cannot help."""


class ClusterError(RuntimeError):
    """The workers are gone, or the same work failed too often."""


class DeviceMemoryError(MemoryError):
    """A device allocation failed. The work may succeed once cached blocks are given up."""


class KernelFallbackWarning(RuntimeWarning):
    """A GPU runs the portable kernels, because the fused ones cannot be used on it."""
