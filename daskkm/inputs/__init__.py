"""Reading any input as rows. Zarr, Dask and the optional libraries load only when needed."""
