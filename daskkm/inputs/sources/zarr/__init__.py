"""The chunks of a Zarr array, fetched and decoded without zarr-python where that is faster."""
