"""From cluster.yaml to a running Client."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from daskkm.cluster.certificates import temporary_security
from daskkm.cluster.local import start_local, start_local_cuda
from daskkm.cluster.options import scheduler_routes
from daskkm.cluster.slurm import key_directory, queue_jobs, start_slurm
from daskkm.config import ClusterConfig, ClusterSource, load_cluster_config
from daskkm.errors import InputError
from daskkm.gpus import count_usable_gpus, nvml_is_restricted

if TYPE_CHECKING:
    from distributed import Client, Security, SpecCluster

__all__ = ["ClusterConfig", "describe_cluster", "load_cluster_config", "start_cluster"]

_CONNECT_SECONDS = 15
_DASK_SETTINGS = {
    # Dask gives a killed worker's nanny 15 s to bring another, and then goes on without it for good.
    "distributed.deploy.lost-worker-timeout": "10m",
    "distributed.worker.http.routes": [],  # they would ask for no certificate
}
_started: dict[str | None, Security] = {}  # by address, so that this process can open further clients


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


def _new_client(config: ClusterConfig) -> Client:
    """A failed client is closed, or it would stay the default, and its finalizer could block the next one."""
    from distributed import Client

    client = Client.__new__(Client)
    try:
        Client.__init__(
            client,
            config.address,
            scheduler_file=config.scheduler_file,
            security=_started.get(config.address),
            timeout=_CONNECT_SECONDS,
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
            "names no certificates: set ca-file, client.cert and client.key under distributed.comm.tls. "
            "A cluster that daskkm started admits only the process that started it"
        ) from None
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"no Dask scheduler answers at {config.address or config.scheduler_file}: {cause}"
        ) from None


_STARTERS: dict[str, Callable[[ClusterConfig, Security], SpecCluster]] = {
    "local": start_local,
    "local-cuda": start_local_cuda,
    "slurm": start_slurm,
}


def _close(closable: Client | SpecCluster) -> None:
    with suppress(TimeoutError):  # a frozen worker is killed with this process; the result matters more
        closable.close()


def _start(config: ClusterConfig, stack: ExitStack) -> SpecCluster:
    """Closing ``stack`` stops the cluster, and then removes its key."""
    import dask

    kind = config.kind
    if kind == "auto":
        kind = "local-cuda" if count_usable_gpus() else "local"
    stack.enter_context(dask.config.set(_DASK_SETTINGS))
    if nvml_is_restricted():  # Dask's monitor would fail in the scheduler and in every worker
        stack.enter_context(dask.config.set({"distributed.diagnostics.nvml": False}))
    security = stack.enter_context(temporary_security(key_directory(config) if kind == "slurm" else None))
    with _interrupts_held(), dask.config.set({"distributed.scheduler.http.routes": scheduler_routes(config)}):
        try:
            cluster = _STARTERS[kind](config, security)
        except RuntimeError as error:
            if not isinstance(error.__cause__, OSError | ValueError):
                raise
            raise InputError(f"the cluster cannot start: {error.__cause__}") from None
        stack.callback(_close, cluster)
    _started[cluster.scheduler_address] = security
    stack.callback(_started.pop, cluster.scheduler_address)
    return cluster


@contextmanager
def start_cluster(config: ClusterSource = None) -> Iterator[Client]:
    """Start a Dask cluster or connect to one, and make its client the current one for a ``with`` block.

    ``config`` is the path of a cluster file, or a mapping with the same keys. With None it is one worker for
    each GPU of this machine, or CPU workers if there is none. Only what is started here is stopped after.
    A cluster that is started here admits only this process, by a certificate of its own.
    """
    settings = load_cluster_config(config)
    from distributed import Client

    with ExitStack() as stack:
        if settings.kind == "scheduler":
            client = _connect(settings)
        else:
            cluster = _start(settings, stack)
            client = Client(cluster)
        stack.callback(_close, client)
        if settings.kind == "slurm":
            queue_jobs(settings, cluster, client)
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
