import pytest
import xarray as xr

from tests.product.conftest import command  # noqa: F401


@pytest.fixture(params=["memory", "dask", "lazy", "zarr2", "zarr3"])
def hold(request, tmp_path):
    """Puts an xarray object into one of the forms that a user may have it in."""

    def convert(data):
        if request.param in ("memory", "dask"):
            return data if request.param == "memory" else data.chunk(y=4, x=3)
        path = tmp_path / "a cubé [1].zarr"
        data.chunk(y=4, x=3).to_zarr(path, mode="w", zarr_format=2 if request.param == "zarr2" else 3)
        return xr.open_zarr(path, chunks=None, mask_and_scale=False) if request.param == "lazy" else path

    return convert
