"""How each library is asked for centres and labels. ``start`` is None for the library's own seeding."""

import os
import time
from contextlib import contextmanager

import numpy as np


def fit_daskkm(data, n_clusters, start, iterations, threads):
    from daskkm import KMeans

    if start is None:
        return _fit_daskkm_timing_seeding(data, n_clusters, iterations)
    model = KMeans(n_clusters, init=start, max_iter=iterations, tol=0, backend="cpu").fit(data)
    details = {
        "n_iter": model.n_iter_,
        "later_iterations_seconds": sum(entry["seconds"] for entry in model.history_[1:]),
        "rechecked_share": float(np.mean([entry["rechecked_share"] for entry in model.history_])),
    }
    return model.cluster_centers_, np.asarray(model.labels_), details


def _fit_daskkm_timing_seeding(data, n_clusters, iterations):
    """The calls that ``KMeans.fit`` makes, with a listener that sees each phase begin."""
    from daskkm import open_data
    from daskkm.fitting import Parameters, fit, open_engine_for
    from daskkm.passes.labelling import keep_labels

    dataset, parameters, began = (
        open_data(data),
        Parameters(n_clusters, init="k-means++", max_iter=iterations, tol=0, seed=0),
        {},
    )

    def listen(progress):
        began.setdefault(progress.phase, time.perf_counter())

    with open_engine_for(dataset, parameters, backend="cpu") as engine:
        result = fit(engine, dataset, parameters, on_progress=listen, observer=keep_labels)
    details = {"n_iter": result.model.n_iter, "seeding_seconds": began["iterating"] - began["seeding"]}
    return result.model.centers, np.concatenate(result.labelling.observed), details


def fit_scikit_learn(data, n_clusters, start, iterations, threads):
    from sklearn.cluster import KMeans

    details = {}

    class Timed(KMeans):
        def _init_centroids(self, *arguments, **options):
            began = time.perf_counter()
            centers = super()._init_centroids(*arguments, **options)
            details["seeding_seconds"] = time.perf_counter() - began
            return centers

    init = "k-means++" if start is None else start
    model = Timed(n_clusters, init=init, n_init=1, max_iter=iterations, tol=0, random_state=0).fit(data)
    return model.cluster_centers_, model.labels_, details | {"n_iter": model.n_iter_}


def fit_faiss(data, n_clusters, start, iterations, threads):
    import faiss

    # By default FAISS would fit on 256 rows a centre.
    sizes = {"min_points_per_centroid": 1, "max_points_per_centroid": len(data)}
    model = faiss.Kmeans(data.shape[1], n_clusters, niter=iterations, seed=0, **sizes)
    model.train(data, init_centroids=start)
    return model.centroids, model.assign(data)[1], {"n_iter": len(model.obj)}


def fit_dask_ml(data, n_clusters, start, iterations, threads):
    import dask
    import dask.array as da
    from dask_ml.cluster import KMeans
    from threadpoolctl import threadpool_limits

    if isinstance(data, str):
        rows = da.from_zarr(data)
    else:
        chunk_rows = min(-(-len(data) // threads), 2**26 // (4 * max(data.shape[1], n_clusters)))
        rows = da.from_array(data, (chunk_rows, -1), name=False)
    init = "k-means||" if start is None else start
    with dask.config.set(num_workers=threads), threadpool_limits(1):
        model = KMeans(n_clusters, init=init, max_iter=iterations, tol=0, random_state=0).fit(rows)
        return model.cluster_centers_, np.asarray(model.labels_), {"n_iter": int(model.n_iter_)}


FITS = {"daskkm": fit_daskkm, "scikit-learn": fit_scikit_learn, "faiss": fit_faiss, "dask-ml": fit_dask_ml}


@contextmanager
def workers_for(peer, workers, memory_limit):
    """One-thread workers, started as each library's users would start them."""
    if peer == "daskkm":
        from daskkm import start_cluster

        config = {"kind": "local", "workers": workers, "threads": 1, "memory_limit": memory_limit}
        with start_cluster(config) as client:
            yield client
        return
    from distributed import Client, LocalCluster

    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    cluster = LocalCluster(n_workers=workers, threads_per_worker=1, memory_limit=memory_limit, **addresses)
    with cluster, Client(cluster) as client:
        yield client
