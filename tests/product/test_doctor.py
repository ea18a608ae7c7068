import distributed
import pytest

from daskkm.commands import doctor
from daskkm.kernels import create_backend

pytestmark = pytest.mark.slow


def test_doctor_reports_each_worker(on_cluster):
    out = on_cluster("doctor").succeeded()
    assert all(f"  {package} " in out for package in ("python", "daskkm", "distributed", "zarr", "numba"))
    assert out.count(" 2 GB host memory") == 2
    assert out.count(create_backend("cpu").describe()["device"]) == 2
    assert out.count("self-check  passed") == 2
    assert out.count("daskkm[cuda13]") == 1


def test_doctor_gives_up_on_a_silent_worker(on_cluster, client, monkeypatch):
    monkeypatch.setattr(doctor, "ANSWER_SECONDS", 2)
    began, released = distributed.Event(client=client), distributed.Event(client=client)
    stuck = client.submit(lambda: (began.set(), released.wait()))
    began.wait()
    try:
        outcome = on_cluster("doctor")
    finally:
        released.set()
        stuck.result()
    outcome.failed(1, "1 of 2")
    assert "FAILED: no answer within 2 s" in outcome.out
    assert outcome.out.count("self-check  passed") == 1


def test_doctor_names_the_missing_extra(command, monkeypatch):
    monkeypatch.setitem(doctor.OPTIONAL, "not-installed", ("hdf5", "HDF5 input"))
    assert 'pip install "daskkm[hdf5]" for HDF5 input' in command("doctor", "--backend", "cpu").succeeded()


def test_doctor_fails_when_a_worker_does(on_cluster):
    outcome = on_cluster("doctor", "--backend", "cuda")  # these workers see no GPU
    outcome.failed(1, "2 of 2")
    assert outcome.out.count("FAILED") == 2


def test_the_self_check_notices_wrong_labels(monkeypatch):
    backend = create_backend("cpu")
    assert doctor.count_wrong_labels(backend) == 0
    assign = backend.assign

    def careless(rows, centers):
        found = assign(rows, centers)
        found.labels[:3] += 1
        return found

    monkeypatch.setattr(backend, "assign", careless)
    assert doctor.count_wrong_labels(backend) == 3


@pytest.mark.parametrize(
    ("found", "words"),
    [
        ({"no_gpu": "CuPy finds none", "has_driver": True, "versions": {"zarr": "3.1"}}, "CuPy finds none"),
        ({"no_gpu": None, "versions": {"zarr": "3.1"}}, "needs dask-cuda"),
        (
            {"no_gpu": None, "versions": {"zarr": "3.4", "dask-cuda": "26.10"}},
            "install zarr 3.1 on the workers",
        ),
    ],
)
def test_advice(found, words):
    (advice,) = doctor.advice_for(found, {"zarr": "3.1"})
    assert words in advice
