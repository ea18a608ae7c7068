"""The GPUs of this machine, as a process that starts workers sees them. Nothing here makes a CUDA context."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence
from importlib.util import find_spec

from daskkm.errors import InputError
from daskkm.kernels.cuda import count_devices, why_unavailable


def _visible() -> list[str] | None:
    """The names in CUDA_VISIBLE_DEVICES, or None if it is not set."""
    if (setting := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    return (
        [] if setting.strip() in ("", "-1", "NoDevFiles") else [name.strip() for name in setting.split(",")]
    )


def _ask_nvml() -> tuple[int, bool]:
    """How many GPUs NVML sees, and whether it hides their memory, as it does for MIG in a container."""
    if find_spec("pynvml") is None:
        return 0, False
    import pynvml

    n_gpus = 0
    try:
        pynvml.nvmlInit()
        n_gpus = pynvml.nvmlDeviceGetCount()
        for index in range(n_gpus):
            pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(index))
    except pynvml.NVMLError as error:
        return n_gpus, isinstance(error, pynvml.NVMLError_NoPermission)
    return n_gpus, False


def nvml_is_restricted() -> bool:
    return _ask_nvml()[1]


def why_no_gpu_workers() -> str | None:
    if find_spec("dask_cuda") is None:
        return "dask-cuda is not installed (install daskkm's cuda12 or cuda13 extra)"
    return why_unavailable()


def count_usable_gpus() -> int:
    """How many GPU workers this machine can have. It warns if there are GPUs that cannot be used."""
    if _visible() == []:
        return 0
    if (reason := why_no_gpu_workers()) is None:
        return count_devices()
    if _ask_nvml()[0]:
        warnings.warn(
            f"this machine has a GPU, but the CPU does the work: {reason}", RuntimeWarning, stacklevel=1
        )
    return 0


def cores_of_gpu_worker() -> int:
    """This process's share of the cores if dask-cuda has started it, with its one thread. Otherwise 0.

    Each of its workers sees all their GPUs, in an order of its own. Dask has counted the cores before
    dask-cuda binds the worker to those near its GPU.
    """
    from dask.system import CPU_COUNT

    if "dask_cuda" not in sys.modules or not (visible := _visible()):
        return 0
    return CPU_COUNT // len(visible)


def physical_devices(devices: Sequence[str]) -> list[str]:
    """Numbers count among the visible GPUs, as in CuPy. dask-cuda would take them for the machine's own."""
    visible = _visible() or [str(index) for index in range(count_devices())]
    names = []
    for device in devices:
        if device.startswith(("GPU-", "MIG-")):
            names.append(device)
        elif device.isdecimal() and int(device) < len(visible):
            names.append(visible[int(device)])
        else:
            raise InputError(
                f"devices: {device} is not a UUID or the number of a visible GPU (0 to {len(visible) - 1})"
            )
    if len(set(names)) < len(names):
        raise InputError(f"devices names a GPU twice: {', '.join(devices)}")
    return names
