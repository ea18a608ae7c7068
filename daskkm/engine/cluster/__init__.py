"""The engine on a Dask cluster: the client's side, the set of workers, one round, and the tasks."""
