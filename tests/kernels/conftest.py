import re
from collections import defaultdict
from pathlib import Path
from zlib import crc32

import pytest

from daskkm.kernels import create_backend
from daskkm.kernels.cuda.backend import CudaBackend
from tests.emulator import EmulatedDevice

COSTLY = r"portable|float16|float64|int\d|\b(?:75|80|89)\b"  # in a case's name: it needs kernels of its own
RARE_TYPES = r"\bint8|int(?:16|32|64)"  # each has the CPU's kernels compiled once more
# The portable path has one regime for all shapes, and shares the kernels of seeding with the fused path.
REPEATED = r"emulated-portable.*\((131, 300, 3|290, 20, 260)\)"
REPEATED += r"|_(draw|greedy|gather|moments|pairwise).*emulated-portable"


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
def pytest_collection_modifyitems(config, items):
    """Thins this folder's cross-products: most cases become slow, and repeats are dropped."""
    repeated = {item for item in items if re.search(REPEATED, item.name)}
    config.hook.pytest_deselected(items=list(repeated))
    items[:] = [item for item in items if item not in repeated]

    emulated = defaultdict(list)
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if item.path.parent != Path(__file__).parent or marks & {"slow", "every_case", "gpu"}:
            continue
        if "emulated" in marks and "large" not in marks:
            emulated[item.originalname].append(item)
        elif "backend" in item.fixturenames and ("large" in marks or re.search(RARE_TYPES, item.name)):
            item.add_marker(pytest.mark.slow)
    for name, cases in emulated.items():
        cases.remove(quick_case(name, cases))
        for item in cases:
            item.add_marker(pytest.mark.slow)


def quick_case(name, cases):
    """One whose kernels other tests compile anyway. The name picks among those, to vary the regime."""
    costs = [len(re.findall(COSTLY, item.name.removeprefix(name))) for item in cases]
    cheap = [item for item, cost in zip(cases, costs, strict=True) if cost == min(costs)]
    return cheap[crc32(name.encode()) % len(cheap)]
