import pytest

from daskkm.kernels import create_backend
from daskkm.kernels.cuda.backend import CudaBackend
from tests.emulator import EmulatedDevice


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
