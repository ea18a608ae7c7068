"""``daskkm doctor``: what is installed, what the workers compute on, and what is missing."""

from __future__ import annotations

import shutil
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from rich.console import Console

from daskkm.commands.progress import Display, plain_console
from daskkm.commands.record import Record, versions
from daskkm.commands.workers import checked_cluster, started_workers
from daskkm.engine import format_size
from daskkm.errors import ClusterError, KernelFallbackWarning
from daskkm.job import Placement
from daskkm.kernels import create_backend
from daskkm.kernels.cuda import why_unavailable
from daskkm.protocols import Backend, Rows

if TYPE_CHECKING:
    from distributed import Client

# Package: its extra, and what it is for.
OPTIONAL = {
    "h5py": ("hdf5", "HDF5 input"),
    "xarray": ("xarray", "image cubes"),
    "rasterio": ("geotiff", "GeoTIFF input and labels"),
    "anndata": ("anndata", "AnnData input"),
    "pylance": ("lance", "Lance datasets"),
    "deltalake": ("delta", "Delta tables"),
    "s3fs": ("s3", "s3:// paths"),
    "dask-jobqueue": ("slurm", "SLURM clusters"),
}
CHECKED_ROWS = 1000
ANSWER_SECONDS = 20  # for a task that does nothing
PROBE_SECONDS = 300  # for the check, which may have to compile kernels


def count_wrong_labels(backend: Backend) -> int:
    """Against float64, on rows so far from the origin that unchecked float32 scores mislabel most of them."""
    rows = (1e4 + np.random.default_rng(0).standard_normal((CHECKED_ROWS, 40))).astype(np.float32)
    centers = rows[:37].copy()
    exact = np.square(rows[:, None].astype(np.float64) - centers).sum(axis=2).argmin(axis=1)
    found = backend.assign(Rows(backend.upload(rows)), backend.load_centers(centers, rows.dtype))
    return int((backend.download(found.labels) != exact).sum())


def probe(backend_name: str) -> Record:
    """Runs on a worker."""
    with warnings.catch_warnings(action="ignore", category=KernelFallbackWarning):  # describe() has the cause
        backend = create_backend(backend_name)
    try:
        return backend.describe() | {
            "backend": backend.name,
            "free_device_memory": backend.free_device_bytes(),
            "wrong_labels": count_wrong_labels(backend),
            "no_gpu": why_unavailable(),
            "has_driver": shutil.which("nvidia-smi") is not None,
            "versions": versions() | versions(OPTIONAL),
        }
    finally:
        backend.close()


def examine(placement: Placement) -> None:
    """Print the findings. Raises ``ClusterError`` if some worker cannot give exact labels."""
    console = plain_console()
    config = checked_cluster(placement)
    installed = versions() | versions(OPTIONAL)
    console.print("Versions")
    for package, version in installed.items():
        console.print(f"  {package:14} {version}")

    console.print("\nWorkers")
    with started_workers(config, console, Display(console).on_compiling) as client:
        if client is None:
            titles = {"here": "this process, as there is no GPU and no worker flag"}
            findings: dict[str, Record | BaseException] = {"here": probe("cpu")}
        else:
            workers = client.scheduler_info(n_workers=-1)["workers"]
            if not workers:
                raise ClusterError("the cluster has no workers")
            titles = {address: _title(worker) for address, worker in workers.items()}
            findings = _ask(client, workers, dict, ANSWER_SECONDS)
            awake = [address for address, found in findings.items() if isinstance(found, dict)]
            findings |= _ask(client, awake, partial(probe, placement.backend), PROBE_SECONDS)

    advice = [
        f'pip install "daskkm[{extra}]" for {purpose}'
        for package, (extra, purpose) in OPTIONAL.items()
        if package not in installed
    ]
    for address, found in findings.items():
        console.print(f"  {titles[address]}")
        _print_findings(console, found)
        if isinstance(found, dict):
            advice += advice_for(found, installed)
    console.print("\nAdvice" if advice else "\nNothing is missing.")
    for line in dict.fromkeys(advice):
        console.print(f"  {line}")
    if failed := sum(not isinstance(found, dict) or found["wrong_labels"] > 0 for found in findings.values()):
        raise ClusterError(f"{failed} of {len(findings)} worker(s) failed the check")


def _ask(
    client: Client, addresses: Iterable[str], task: Callable[[], Record], seconds: float
) -> dict[str, Record | BaseException]:
    """What a task returns or raises on each worker."""
    futures = {address: client.submit(task, workers=[address], pure=False) for address in addresses}
    deadline = time.monotonic() + seconds
    answers: dict[str, Record | BaseException] = {}
    for address, future in futures.items():
        try:
            answers[address] = future.result(timeout=max(deadline - time.monotonic(), 1))
        except TimeoutError:
            answers[address] = ClusterError(f"no answer within {seconds:g} s; it is frozen, or busy")
        except Exception as error:
            answers[address] = error
        future.release()
    return answers


def _title(worker: Record) -> str:
    limit = format_size(worker["memory_limit"]) if worker["memory_limit"] else "unlimited"
    return f"worker {worker['name']} on {worker['host']}: {worker['nthreads']} thread(s), {limit} host memory"


def _print_findings(console: Console, found: Record | BaseException) -> None:
    if not isinstance(found, dict):
        console.print(f"    FAILED: {found}")
        return
    device = found["device"]
    if "device_memory" in found:
        device += (
            f", {format_size(found['free_device_memory'])} free of {format_size(found['device_memory'])}"
        )
    wrong = found["wrong_labels"]
    check = f"{'FAILED' if wrong else 'passed'}: {wrong} of {CHECKED_ROWS} labels differ from float64"
    if found["backend"] == "cuda":
        fused = f"are not used: {found['fallback']}" if found["fallback"] else "match the portable ones"
        check += f"; the fused kernels {fused}"
    console.print(f"    device      {device}\n    kernels     {found['backend']}, {found['kernels']}")
    console.print(f"    self-check  {check}")


def advice_for(found: Record, installed: dict[str, str]) -> list[str]:
    """What would help a worker, given what the client has installed."""
    advice = []
    install = 'pip install "daskkm[cuda13]" (driver 580 or newer) or "daskkm[cuda12]"'
    if found["no_gpu"] and found["has_driver"]:
        advice.append(f"there is an NVIDIA driver, but {found['no_gpu']}: {install}")
    elif found["no_gpu"]:
        advice.append(f"no NVIDIA driver was found, so the CPU computes; on a machine with a GPU, {install}")
    elif "dask-cuda" not in found["versions"]:
        advice.append(f"one worker for each GPU needs dask-cuda: {install}")
    for package in ("daskkm", "dask", "distributed", "zarr", *OPTIONAL):
        here, there = installed.get(package), found["versions"].get(package)
        if here and here != there and package != "dask-jobqueue":
            advice.append(f"install {package} {here} on the workers, to match; one has {there or 'none'}")
    return advice
