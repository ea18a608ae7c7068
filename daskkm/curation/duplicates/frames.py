"""``daskkm.find_duplicates``."""

from __future__ import annotations

import atexit
import tempfile
import uuid
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

import pandas as pd

from daskkm.curation.duplicates.driver import search_duplicates
from daskkm.curation.duplicates.query import DuplicateQuery
from daskkm.curation.stages import Workspace
from daskkm.engine import current_client
from daskkm.files.locations import Location, PathLike
from daskkm.fitting.frames import lazy_frame, to_pandas, with_index
from daskkm.inputs.dataset import open_data

if TYPE_CHECKING:
    import dask.dataframe as dd


def find_duplicates(
    X: object,
    threshold: float,
    *,
    n_clusters: int | None = None,
    nan_policy: str = "raise",
    backend: str = "auto",
    scratch: PathLike | None = None,
) -> pd.DataFrame | dd.DataFrame:
    """Find the rows that have a cosine similarity of at least ``threshold`` with an earlier row.

    The answer is that of comparing all pairs in float64. The search runs at once, on the current Dask client
    if there is one.

    Parameters
    ----------
    X : path, array or Dataset
        Dense rows, in any form that ``open_data`` takes or returns.
    threshold : float
        Above 0, and at most 1.
    n_clusters : int, optional
        The clusters that divide the search. They change its time, and not its answer.
    nan_policy : {"raise", "omit"}
        Omitted rows are kept and match nothing, as zero rows do.
    backend : {"auto", "cpu", "cuda"}
    scratch : path or URL, optional
        A folder that every worker can write to, with room for a few copies of ``X``. By default the
        temporary folder of this machine.

    Returns
    -------
    pandas.DataFrame for rows in memory, otherwise dask.dataframe.DataFrame
        In input order: ``id``, ``keep``, ``duplicate_of``, ``similarity`` and the kept columns.
        ``duplicate_of`` is the id of the most similar earlier row, and of the first in a tie. A Dask frame
        reads the matches from the scratch folder, where they stay until this process ends.
    """
    dataset = open_data(X)
    query = DuplicateQuery(dataset, threshold, n_clusters, nan_policy=nan_policy)
    folder = Location(scratch or tempfile.gettempdir()) / f"daskkm-duplicates-{uuid.uuid4().hex}"
    with ExitStack() as cleanup:
        cleanup.callback(folder.remove)
        folder.make_folder()
        search = search_duplicates(Workspace(folder, backend, current_client()), query)
        verdicts, edges = search.verdicts, search.block_edges.tolist()
        if dataset.in_memory:
            with closing(verdicts.columns):
                frame = to_pandas(verdicts.read(0, edges[-1]))
            return with_index(frame, dataset.index)
        atexit.register(cleanup.pop_all().close)
    return lazy_frame(verdicts.read, edges, verdicts.schema)
