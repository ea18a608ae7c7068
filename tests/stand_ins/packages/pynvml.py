"""NVML with one GPU. With STAND_IN_MIG set, it keeps the memory secret, as for MIG in a container."""

import os
from types import SimpleNamespace


class NVMLError(Exception):
    pass


for _name in ("NoPermission", "NotSupported", "LibraryNotFound", "DriverNotLoaded", "Unknown"):
    globals()[f"NVMLError_{_name}"] = type(f"NVMLError_{_name}", (NVMLError,), {})


def nvmlInit():
    pass


def nvmlDeviceGetCount():
    return 1


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetName(handle):
    return "NVIDIA H100"


def nvmlDeviceGetUtilizationRates(handle):
    return SimpleNamespace(gpu=0)


def nvmlDeviceGetMemoryInfo(handle):
    if os.environ.get("STAND_IN_MIG"):
        raise globals()["NVMLError_NoPermission"]("Insufficient Permissions")
    return SimpleNamespace(total=2 << 30, used=0)
