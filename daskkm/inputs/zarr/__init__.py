"""Reading Zarr arrays and groups."""
