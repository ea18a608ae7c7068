"""Workers in the jobs of a SLURM queue."""

from __future__ import annotations

import math
import os
import shlex
import shutil
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from daskkm.cluster.options import LOOPBACK, log_level, scheduler_options
from daskkm.config import ClusterConfig, SlurmConfig
from daskkm.errors import ClusterError, InputError

if TYPE_CHECKING:
    from dask_jobqueue import SLURMCluster
    from distributed import Client, Security, SpecCluster


def key_directory(config: ClusterConfig) -> Path:
    """A folder that the compute nodes see too."""
    import dask

    chosen = config.slurm and config.slurm.key_directory
    site = dask.config.get("jobqueue.slurm.shared-temp-directory", None)
    return Path(chosen or os.path.expandvars(site or "~")).expanduser()


def slurm_job_options(config: ClusterConfig, security: Security) -> dict[str, Any]:
    """For dask-jobqueue, which joins them into a script with no quoting of its own."""
    slurm = config.slurm or SlurmConfig()
    n_workers = max(1, slurm.gpus_per_job)
    directives, arguments = [], ["--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]
    if slurm.gpus_per_job:
        directives.append(":".join(filter(None, ["--gres=gpu", slurm.gpu_type, str(slurm.gpus_per_job)])))
    if slurm.gpus_per_job and config.rmm_pool_size:
        arguments += ["--rmm-pool-size", str(config.rmm_pool_size), "--set-rmm-allocator-for-libs", "cupy"]
        arguments.append("--rmm-track-allocations")
    files = security.get_tls_config_for_role("worker")
    for key in ("ca_file", "cert", "key"):
        arguments += [f"--tls-{key.replace('_', '-')}", shlex.quote(files[key])]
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
    no_pages = "export DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'"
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
        "job_script_prologue": [*slurm.prologue, untrimmed, no_pages],
    }


def start_slurm(config: ClusterConfig, security: Security) -> SLURMCluster:
    if find_spec("dask_jobqueue") is None:
        raise InputError("a SLURM cluster needs dask-jobqueue: install daskkm's slurm extra")
    if shutil.which("sbatch") is None:
        raise InputError("a SLURM cluster needs the command sbatch, which is not on this machine's PATH")
    on_interrupt = signal.getsignal(signal.SIGINT)
    from dask_jobqueue import SLURMCluster
    from dask_jobqueue.slurm import SLURMJob

    if signal.getsignal(signal.SIGINT) != on_interrupt:  # its import makes Ctrl-C exit with status 0
        signal.signal(signal.SIGINT, on_interrupt)
    if config.slurm and config.slurm.log_directory:
        Path(config.slurm.log_directory).mkdir(parents=True, exist_ok=True)
    scheduler = scheduler_options(config) | ({"host": config.host} if config.host else {})

    class QuotedJob(SLURMJob):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            # Given the Security, it would name the files a second time, without quotes.
            super().__init__(*arguments, **options | {"security": None})

    return SLURMCluster(
        job_cls=QuotedJob,  # type: ignore[arg-type]
        security=security,
        scheduler_options=scheduler,
        silence_logs=log_level(config),
        **slurm_job_options(config, security),
    )


def queue_jobs(config: ClusterConfig, cluster: SpecCluster, client: Client) -> None:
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
