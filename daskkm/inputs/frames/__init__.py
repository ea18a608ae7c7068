"""Data frames and their columns: pandas, Polars, Arrow and Dask."""
