"""Dask arrays as input and as output."""
