"""From cluster.yaml to a running Client."""

from __future__ import annotations

import logging
import math
import os
import shlex
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from daskkm.config import (
    ClusterConfig,
    ClusterSource,
    Size,
    SlurmConfig,
    Strict,
    load_cluster_config,
    load_yaml,
    validate,
)
from daskkm.errors import ClusterError, InputError
from daskkm.gpus import count_usable_gpus, nvml_is_restricted, physical_devices, why_no_gpu_workers

if TYPE_CHECKING:
    from dask_jobqueue import SLURMCluster
    from distributed import Client, LocalCluster, SpecCluster, Status

__all__ = [
    "ClusterConfig",
    "Size",
    "Strict",
    "describe_cluster",
    "load_cluster_config",
    "load_yaml",
    "start_cluster",
    "validate",
]

LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = 15
# Dask gives a killed worker's nanny 15 s to bring another, and then goes on without it for good.
_RESTART_PATIENCE = {"distributed.deploy.lost-worker-timeout": "10m"}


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


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Threads and processes started meanwhile never see SIGINT, so Ctrl-C leaves closing them to this one."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()  # starting it later would unblock the signal
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _scheduler_options(config: ClusterConfig) -> dict[str, Any]:
    # With no address Dask still serves HTTP, on port 8787 of every interface.
    address = config.dashboard or "0"
    return {
        "dashboard": config.dashboard is not None,
        "dashboard_address": address if address.rpartition(":")[0] else f"{LOOPBACK}:{address.lstrip(':')}",
        "worker_ttl": config.worker_ttl or 60.0,
    }


def _log_level(config: ClusterConfig) -> int:
    """By default, nothing: errors reach the caller as exceptions."""
    return (
        logging.getLevelNamesMapping()[config.log_level.upper()] if config.log_level else logging.CRITICAL + 1
    )


def _local_options(config: ClusterConfig) -> dict[str, Any]:
    return {
        "host": None if config.interface else config.host or LOOPBACK,
        "interface": config.interface,
        "scheduler_kwargs": _scheduler_options(config),
        "silence_logs": _log_level(config),
        "worker_class": _nanny_class(),
        "local_directory": config.local_directory,
        **({"memory_limit": config.memory_limit} if config.memory_limit else {}),
    }


def _start_local(config: ClusterConfig) -> LocalCluster:
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=config.workers,
        threads_per_worker=config.threads,
        env={"CUDA_VISIBLE_DEVICES": ""},  # or each would take the first GPU for its own
        **_local_options(config),
    )


def _start_local_cuda(config: ClusterConfig) -> LocalCluster:
    if reason := why_no_gpu_workers():
        raise InputError(f"GPU workers need dask-cuda and a GPU, but {reason}")
    devices = physical_devices(config.devices) if config.devices else None
    n_gpus = len(devices) if devices else count_usable_gpus()
    if config.workers and config.workers > n_gpus:
        raise InputError(f"{config.workers} GPU workers need a GPU each, and there are {n_gpus}")
    options = _local_options(config)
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


def slurm_job_options(config: ClusterConfig) -> dict[str, Any]:
    """For dask-jobqueue, which joins them into a script with no quoting of its own."""
    slurm = config.slurm or SlurmConfig()
    n_workers = max(1, slurm.gpus_per_job)
    directives, arguments = [], ["--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]
    if slurm.gpus_per_job:
        directives.append(":".join(filter(None, ["--gres=gpu", slurm.gpu_type, str(slurm.gpus_per_job)])))
    if slurm.gpus_per_job and config.rmm_pool_size:
        arguments += ["--rmm-pool-size", str(config.rmm_pool_size), "--set-rmm-allocator-for-libs", "cupy"]
        arguments.append("--rmm-track-allocations")
    python = shlex.quote(slurm.python or sys.executable)
    names_host = config.host not in (None, "0.0.0.0", "::")
    if names_host:
        # Dask would listen on every interface of the node, not only the one that faces the scheduler.
        find_address = f'from distributed.utils import get_ip; print(get_ip("{config.host}"))'
        arguments += ["--host", f'"$({python} -c {shlex.quote(find_address)})"']
    if slurm.log_directory:
        pattern = f"{slurm.log_directory.replace('%', '%%')}/daskkm-%j.log"
        directives.append(f"--output={shlex.quote(pattern)}")
    # A mapping, since Dask would put the key in lower case if it were part of the variable's name.
    untrimmed = "export DASK_DISTRIBUTED__NANNY__PRE_SPAWN_ENVIRON=\"{'MALLOC_TRIM_THRESHOLD_': None}\""
    return {
        "job_name": "daskkm",
        "queue": slurm.partition,
        "account": slurm.account,
        "walltime": slurm.walltime,
        "processes": n_workers,
        "cores": slurm.gpus_per_job or slurm.cores_per_worker,  # task threads; the other cores read
        "job_cpu": n_workers * slurm.cores_per_worker,
        "memory": n_workers * (config.memory_limit or 0),
        # Given None, dask-jobqueue adds the site's interface, which a worker refuses beside --host.
        "interface": "" if names_host else config.interface,
        "python": python,
        "worker_command": "dask_cuda.cli" if slurm.gpus_per_job else "distributed.cli.dask_worker",
        "worker_extra_args": arguments,
        "local_directory": config.local_directory and shlex.quote(config.local_directory),
        "job_extra_directives": [*directives, *slurm.directives],
        "job_script_prologue": [*slurm.prologue, untrimmed],
    }


def _start_slurm(config: ClusterConfig) -> SLURMCluster:
    if find_spec("dask_jobqueue") is None:
        raise InputError("a SLURM cluster needs dask-jobqueue: install daskkm's slurm extra")
    if shutil.which("sbatch") is None:
        raise InputError("a SLURM cluster needs the command sbatch, which is not on this machine's PATH")
    on_interrupt = signal.getsignal(signal.SIGINT)
    from dask_jobqueue import SLURMCluster

    if signal.getsignal(signal.SIGINT) != on_interrupt:  # its import makes Ctrl-C exit with status 0
        signal.signal(signal.SIGINT, on_interrupt)
    if config.slurm and config.slurm.log_directory:
        Path(config.slurm.log_directory).mkdir(parents=True, exist_ok=True)
    scheduler = _scheduler_options(config) | ({"host": config.host} if config.host else {})
    return SLURMCluster(
        scheduler_options=scheduler, silence_logs=_log_level(config), **slurm_job_options(config)
    )


def _queue_jobs(config: ClusterConfig, cluster: SpecCluster, client: Client) -> None:
    """Wait for the first worker only. The others join the fit as their jobs begin."""
    slurm = config.slurm or SlurmConfig()

    async def submit() -> None:
        await cluster

    # Not ``scale``: it submits in the background, where a refusal by sbatch would only be logged.
    for _ in range(math.ceil((config.workers or 1) / max(1, slurm.gpus_per_job))):
        cluster.worker_spec.update(cluster.new_worker_spec())
    try:
        cluster.sync(submit)
        client.wait_for_workers(1, timeout=slurm.queue_wait)
    except RuntimeError as error:
        from distributed import Status

        for job in cluster.workers.values():
            if job.job_id is None:
                job.status = Status.failed  # or closing the cluster trips over it
        raise InputError(f"sbatch refused the job: {str(error).strip().splitlines()[-1]}") from None
    except TimeoutError:
        raise ClusterError(f"no SLURM job brought a worker within {slurm.queue_wait:g} s") from None


def _new_client(config: ClusterConfig) -> Client:
    """A failed client is closed, or it would stay the default, and its finalizer could block the next one."""
    from distributed import Client

    client = Client.__new__(Client)
    try:
        Client.__init__(
            client, config.address, scheduler_file=config.scheduler_file, timeout=_CONNECT_SECONDS
        )
    except Exception:
        with suppress(AttributeError):  # it failed before there was anything to close
            _close(client)
        raise
    return client


def _connect(config: ClusterConfig) -> Client:
    if config.scheduler_file and not Path(config.scheduler_file).is_file():
        raise InputError(f"the scheduler file {config.scheduler_file} does not exist")
    try:
        return _new_client(config)
    except TypeError as error:
        if "ssl_context" not in str(error):
            raise
        raise InputError(
            f"the scheduler at {config.address or config.scheduler_file} uses TLS, and Dask's configuration "
            "names no certificates: set ca-file, client.cert and client.key under distributed.comm.tls"
        ) from None
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"no Dask scheduler answers at {config.address or config.scheduler_file}: {cause}"
        ) from None


_STARTERS: dict[str, Callable[[ClusterConfig], SpecCluster]] = {
    "local": _start_local,
    "local-cuda": _start_local_cuda,
    "slurm": _start_slurm,
}


def _close(closable: Client | SpecCluster) -> None:
    with suppress(TimeoutError):  # a frozen worker is killed with this process; the result matters more
        closable.close()


@contextmanager
def start_cluster(config: ClusterSource = None) -> Iterator[Client]:
    """Start a Dask cluster or connect to one, and make its client the current one for a ``with`` block.

    ``config`` is the path of a cluster file, or a mapping with the same keys. With None it is one worker for
    each GPU of this machine, or CPU workers if there is none. Only what is started here is stopped after.
    """
    settings = load_cluster_config(config)
    import dask
    from distributed import Client

    with ExitStack() as stack:
        if settings.kind == "scheduler":
            client = _connect(settings)
        else:
            kind = settings.kind
            if kind == "auto":
                kind = "local-cuda" if count_usable_gpus() else "local"
            stack.enter_context(dask.config.set(_RESTART_PATIENCE))
            if nvml_is_restricted():  # Dask's monitor would fail in the scheduler and in every worker
                stack.enter_context(dask.config.set({"distributed.diagnostics.nvml": False}))
            with _interrupts_held():
                try:
                    cluster = _STARTERS[kind](settings)
                except RuntimeError as error:
                    if not isinstance(error.__cause__, OSError | ValueError):
                        raise
                    raise InputError(f"the cluster cannot start: {error.__cause__}") from None
                stack.callback(_close, cluster)
            client = Client(cluster)
        stack.callback(_close, client)
        if settings.kind == "slurm":
            _queue_jobs(settings, cluster, client)
        yield client


def describe_cluster(client: Client) -> str:
    """One line on what a client is connected to."""
    from distributed import LocalCluster

    info = client.scheduler_info(n_workers=-1)
    workers = list(info["workers"].values())
    kind = type(client.cluster).__name__ if client.cluster else "existing scheduler"
    sort = {"LocalCUDACluster": "GPU ", LocalCluster.__name__: "CPU "}.get(kind, "")
    line = f"{len(workers)} {sort}worker{'s' * (len(workers) != 1)} ({kind} at {info['address']})"
    if workers and all(worker["memory_limit"] for worker in workers):
        threads = sum(worker["nthreads"] for worker in workers)
        memory = sum(worker["memory_limit"] for worker in workers)
        line += f", {threads} thread{'s' * (threads != 1)} and {memory / 1e9:.1f} GB in all"
    return line
