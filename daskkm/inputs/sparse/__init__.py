"""Sparse rows: in memory, in Dask chunks, and stored as the three arrays of CSR."""
