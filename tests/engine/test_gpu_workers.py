"""Starting workers on machines with GPUs: with stand-ins for NVML, CuPy and dask-cuda, and on a GPU."""

import os
import subprocess
import sys
from importlib import import_module

import pytest

from daskkm.cluster import describe_cluster, start_cluster
from daskkm.errors import InputError
from daskkm.gpus import count_usable_gpus, physical_devices
from tests import stand_ins


@pytest.fixture
def card(monkeypatch):
    import_module("distributed")  # first, or it would keep the stand-in for NVML
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with stand_ins.installed():
        yield import_module("cupy").cuda.card


def first_lines(config, **variables):
    """Starts a cluster in a new process, since Dask looks at NVML only once."""
    script = (
        "import os; from daskkm.cluster import *\n"
        f"with start_cluster({config!r}) as client:\n"
        "    print(describe_cluster(client))\n"
        "    print(*client.run(os.getenv, 'CUDA_VISIBLE_DEVICES').values())"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines(), done.stderr


def with_stand_ins(**variables):
    return {
        "PYTHONPATH": os.pathsep.join(map(str, [stand_ins.PACKAGES, stand_ins.PACKAGES.parents[2]])),
        **variables,
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["local-cuda", "local"])
def test_workers_start_under_mig_in_a_container(kind):
    variables = with_stand_ins(STAND_IN_MIG="1", CUDA_VISIBLE_DEVICES="MIG-0b1c")
    (line, visible), _ = first_lines({"kind": kind, "workers": 1}, **variables)
    assert (line[:5], visible) == (("1 CPU", "") if kind == "local" else ("1 GPU", "MIG-0b1c"))


@pytest.mark.slow
def test_a_worker_gets_the_visible_gpu_with_its_number():
    (_, visible), _ = first_lines({"devices": [0]}, **with_stand_ins(CUDA_VISIBLE_DEVICES="1"))
    assert visible == "1"


def test_numbers_count_among_the_visible_gpus(card, monkeypatch):
    card.count = 4
    assert physical_devices(["3", "0"]) == ["3", "0"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-ab,2")
    assert physical_devices(["2", "1", "MIG-cd"]) == ["2", "GPU-ab", "MIG-cd"]
    assert physical_devices(["0"]) == ["5"]
    for devices, words in [
        (["3"], r"visible GPU \(0 to 2\)"),
        (["cuda:0"], "UUID"),
        (["1", "GPU-ab"], "twice"),
    ]:
        with pytest.raises(InputError, match=words):
            physical_devices(devices)


def test_a_gpu_that_cupy_cannot_use_gives_a_warning_and_cpu_workers(card, monkeypatch):
    assert count_usable_gpus() == 1
    card.driver_error = "cudaErrorInsufficientDriver: CUDA driver version is insufficient"
    monkeypatch.setattr("distributed.deploy.local.CPU_COUNT", 3)
    with (
        pytest.warns(RuntimeWarning, match="has a GPU.*driver version"),
        start_cluster({"workers": 1}) as client,
    ):
        line = describe_cluster(client)
    assert line.startswith("1 CPU worker")
    assert "3 threads" in line
    with pytest.raises(InputError, match="driver version"), start_cluster({"kind": "local-cuda"}):
        pass


@pytest.mark.filterwarnings("error")
def test_gpus_hidden_on_purpose_give_no_warning(card, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert count_usable_gpus() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["auto", "local"])
def test_workers_start_on_this_machine_whatever_nvml_tells(kind):
    (line, _), _ = first_lines({"kind": kind, "workers": 1})
    assert line.startswith("1 CPU" if kind == "local" else "1 GPU")


@pytest.mark.gpu
def test_number_zero_is_the_first_visible_card():
    (last,) = physical_devices([str(count_usable_gpus() - 1)])
    (_, visible), _ = first_lines({"devices": [0]}, CUDA_VISIBLE_DEVICES=last)
    assert visible == last


@pytest.mark.gpu
def test_a_card_that_only_nvml_sees_gives_a_warning():
    (line, _), errors = first_lines({"workers": 1}, CUDA_VISIBLE_DEVICES="999")
    assert line.startswith("1 CPU")
    assert "has a GPU, but the CPU does the work" in errors
