"""dask-cuda's cluster, with plain workers."""

import os

import pynvml
from distributed import LocalCluster


class LocalCUDACluster(LocalCluster):
    def __init__(
        self,
        CUDA_VISIBLE_DEVICES=None,
        n_workers=None,
        device_memory_limit="default",
        rmm_pool_size=None,
        rmm_allocator_external_lib_list=None,
        rmm_track_allocations=False,
        **options,
    ):
        # The names that it is given replace the variable, so numbers are the machine's own.
        devices = CUDA_VISIBLE_DEVICES or os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")
        if device_memory_limit == "default" or options.get("data") is None:
            pynvml.nvmlDeviceGetMemoryInfo(0)
        super().__init__(
            n_workers=n_workers or len(devices),
            threads_per_worker=1,
            env={"CUDA_VISIBLE_DEVICES": ",".join(map(str, devices))},
            config={"distributed.comm.ucx": {}},
            **options,
        )
