import numpy as np
import zarr

from daskkm.fitting import Parameters, fit, open_engine_for
from daskkm.inputs.dataset import open_data
from tests import oracle

SEEDINGS = ["k-means++", "k-means||", "random"]


def column(*values, dtype=np.float64):
    return np.array(values, dtype)[:, None]


def blobs(n_rows, n_features, n_blobs, spread=6.0, seed=0, dtype=np.float64):
    rng = np.random.default_rng(seed)
    means = rng.standard_normal((n_blobs, n_features)) * spread
    return (means[rng.integers(0, n_blobs, n_rows)] + rng.standard_normal((n_rows, n_features))).astype(dtype)


def to_zarr(path, rows, chunk_rows):
    zarr.create_array(path, data=rows, chunks=(chunk_rows, rows.shape[1]), compressors=None)
    return path


def sorted_centers(model):
    return np.sort(model.cluster_centers_[:, 0]).tolist()


def assert_exact(model, rows, weights=None):
    """Labels, sizes and inertia all belong to the returned centres."""
    np.testing.assert_array_equal(np.asarray(model.labels_), oracle.assign(rows, model.cluster_centers_)[0])
    _, _, counts, inertia = oracle.totals(rows, model.cluster_centers_, weights)
    np.testing.assert_array_equal(model.cluster_sizes_, counts)
    np.testing.assert_allclose(model.inertia_, inertia, rtol=1e-6)


def run_fit(
    data, n_clusters, *, engine_options=None, checkpoint=None, on_progress=None, write=None, **parameters
):
    """A fit as the command line makes it. Returns its result and the engine's statistics."""
    dataset, parameters = open_data(data), Parameters(n_clusters, **parameters)
    with open_engine_for(dataset, parameters, **(engine_options or {})) as engine:
        options = {"checkpoint": checkpoint, "on_progress": on_progress, "open_writer": lambda: (write, None)}
        result = fit(engine, dataset, parameters, **options)
        return result, engine.stats


def interrupt_at(phase, restart=0, iteration=0, error=KeyboardInterrupt):
    def listen(progress):
        if (progress.phase, progress.restart, progress.iteration) == (phase, restart, iteration):
            raise error

    return listen


def without_times(history):
    return [(record["iteration"], record["inertia"], record["shift"]) for record in history]
