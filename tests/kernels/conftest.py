import re
from collections import defaultdict
from pathlib import Path
from zlib import crc32

import pytest

from daskkm.kernels import create_backend
from daskkm.kernels.cuda.backend import CudaBackend
from tests.emulator import EmulatedDevice

COSTLY = r"portable|float16|float64|int\d|\b(?:75|80|89)\b"  # in a case's name: it needs kernels of its own


def real_device(architecture=None):
    from daskkm.kernels.cuda.device import Device

    if architecture and Device().architecture <= architecture:
        pytest.skip("this card runs those kernels natively, or not at all")
    return Device(architecture)


BACKENDS = {
    "cpu": lambda: create_backend("cpu"),
    "gpu-fused": lambda: CudaBackend(real_device(), fused=True),
    "gpu-portable": lambda: CudaBackend(real_device(), fused=False),
    "emulated-fused": lambda: CudaBackend(EmulatedDevice(), fused=True),
    "emulated-portable": lambda: CudaBackend(EmulatedDevice(), fused=False),
}


def marked(name):
    kind = name.split("-")[0]
    return pytest.param(name, marks=[] if kind == "cpu" else getattr(pytest.mark, kind))


@pytest.fixture(scope="module", params=[marked(name) for name in BACKENDS])
def backend(request):
    backend = BACKENDS[request.param]()
    yield backend
    backend.close()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Thins the emulated cross-products: a test keeps one quick case, and the others become slow.

    The quick case prefers float32 on the fused kernels, since those are compiled for other tests anyway.
    Its place among the cases follows from the test's name, so that the tests between them meet every regime.
    """
    cases = defaultdict(list)
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if (
            item.path.parent == Path(__file__).parent
            and "emulated" in marks
            and not marks & {"slow", "large"}
        ):
            cases[item.function].append(item)
    for function, group in cases.items():
        if any(mark.name == "every_case" for mark in group[0].iter_markers()):
            continue
        costs = [len(re.findall(COSTLY, item.name.partition("[")[2])) for item in group]
        cheap = [item for item, cost in zip(group, costs, strict=True) if cost == min(costs)]
        quick = cheap[crc32(function.__name__.encode()) % len(cheap)]
        for item in group:
            if item is not quick:
                item.add_marker(pytest.mark.slow)
