import pytest

from daskkm.kernels import create_backend


@pytest.fixture(scope="module", params=["cpu"])
def backend(request):
    backend = create_backend(request.param)
    yield backend
    backend.close()
