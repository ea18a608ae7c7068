"""Workers on this machine."""

from __future__ import annotations

import os
import sys
import threading
from contextlib import ExitStack
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from daskkm.cluster.options import LOOPBACK, log_level, scheduler_options
from daskkm.config import ClusterConfig
from daskkm.errors import InputError
from daskkm.gpus import count_usable_gpus, nvml_is_restricted, physical_devices, why_no_gpu_workers

if TYPE_CHECKING:
    from distributed import LocalCluster, Security, Status


class _Spawning:
    """The state of this process while workers are being started, which may be several at once.

    Dask would leave its workers' environment in this process, and Python would run the user's script again in
    each worker unless that has a ``__main__`` guard. Workers need nothing from it: Dask sends it by value.
    """

    _lock = threading.Lock()
    _depth = 0
    _undo = ExitStack()

    @classmethod
    def enter(cls, variables: list[str]) -> None:
        with cls._lock:
            cls._depth += 1
            if cls._depth > 1:
                return
            main = sys.modules["__main__"]
            cls._undo.callback(setattr, main, "__spec__", getattr(main, "__spec__", None))
            main.__spec__ = ModuleSpec("__main__", None)
            for name in variables:
                if (value := os.environ.pop(name, None)) is not None:
                    cls._undo.callback(os.environ.__setitem__, name, value)
                cls._undo.callback(os.environ.pop, name, None)

    @classmethod
    def leave(cls) -> None:
        with cls._lock:
            cls._depth -= 1
            if not cls._depth:
                cls._undo.close()


@cache
def _nanny_class() -> type:
    from distributed import Nanny

    class TidyNanny(Nanny):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)
            self._variables = list(self.pre_spawn_env)
            # Dask's default makes malloc return every freed buffer to the system, which slows reading.
            for environment in (self.pre_spawn_env, self.env):
                if environment.get("MALLOC_TRIM_THRESHOLD_") == "65536":
                    del environment["MALLOC_TRIM_THRESHOLD_"]

        async def instantiate(self) -> Status:
            _Spawning.enter(self._variables)
            try:
                return await super().instantiate()
            finally:
                _Spawning.leave()

    return TidyNanny


def _local_options(config: ClusterConfig, security: Security) -> dict[str, Any]:
    return {
        "host": None if config.interface else config.host or LOOPBACK,
        "interface": config.interface,
        "security": security,
        "scheduler_kwargs": scheduler_options(config),
        "silence_logs": log_level(config),
        "worker_class": _nanny_class(),
        "local_directory": config.local_directory,
        **({"memory_limit": config.memory_limit} if config.memory_limit else {}),
    }


def start_local(config: ClusterConfig, security: Security) -> LocalCluster:
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=config.workers,
        threads_per_worker=config.threads,
        env={"CUDA_VISIBLE_DEVICES": ""},  # or each would take the first GPU for its own
        **_local_options(config, security),
    )


def start_local_cuda(config: ClusterConfig, security: Security) -> LocalCluster:
    if reason := why_no_gpu_workers():
        raise InputError(f"GPU workers need dask-cuda and a GPU, but {reason}")
    devices = physical_devices(config.devices) if config.devices else None
    n_gpus = len(devices) if devices else count_usable_gpus()
    if config.workers and config.workers > n_gpus:
        raise InputError(f"{config.workers} GPU workers need a GPU each, and there are {n_gpus}")
    options = _local_options(config, security)
    if config.rmm_pool_size:
        if find_spec("rmm") is None:
            raise InputError("rmm_pool_size needs the package rmm-cu12 or rmm-cu13")
        # Tracking is how the memory plan learns what part of the pool is in use.
        options |= {"rmm_allocator_external_lib_list": ["cupy"], "rmm_track_allocations": True}
    if nvml_is_restricted():  # dask-cuda asks NVML for the device's size, to know when to spill
        options |= {"device_memory_limit": None, "data": {}}
    from dask_cuda import LocalCUDACluster

    return LocalCUDACluster(
        CUDA_VISIBLE_DEVICES=devices, n_workers=config.workers, rmm_pool_size=config.rmm_pool_size, **options
    )
