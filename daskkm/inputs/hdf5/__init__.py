"""Reading HDF5 files, and so those of NetCDF-4."""
