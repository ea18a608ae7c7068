"""``daskkm.find_duplicates``."""

from __future__ import annotations

import atexit
import tempfile
import uuid
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING

import pandas as pd

from daskkm.curation.duplicates.corpus import Corpus, Precedence, open_preferring
from daskkm.curation.duplicates.driver import search_duplicates
from daskkm.curation.duplicates.query import DuplicateQuery
from daskkm.curation.stages import Workspace
from daskkm.engine import current_client
from daskkm.files.locations import Location, PathLike
from daskkm.fitting.frames import lazy_frame, to_pandas, with_index
from daskkm.inputs.dataset import open_data
from daskkm.inputs.opened import Dataset
from daskkm.outputs.model import read_model

if TYPE_CHECKING:
    import dask.dataframe as dd


def find_duplicates(
    X: object,
    threshold: float,
    *,
    against: object = None,
    prefer: str | None = None,
    n_clusters: int | None = None,
    model: PathLike | None = None,
    probes: int | None = None,
    seed: int = 0,
    nan_policy: str | None = None,
    backend: str = "auto",
    scratch: PathLike | None = None,
) -> pd.DataFrame | dd.DataFrame:
    """Find the rows that have a cosine similarity of at least ``threshold`` with an earlier kept row.

    The answer is that of comparing all pairs in float64. The search runs at once, on the current Dask client
    if there is one.

    Parameters
    ----------
    X : path, array or Dataset
        Dense rows, in any form that ``open_data`` takes or returns.
    threshold : float
        Above 0, and at most 1.
    against : path, array or Dataset, or a list of those, optional
        References. Each of their rows counts as kept, and as earlier than ``X``.
    prefer : str, optional
        A column of numbers or times. Rows are taken highest first, and then in input order. If ``X`` is an
        opened dataset, it is one of the kept columns.
    n_clusters : int, optional
        The clusters that divide the search. They change its time, and not its answer.
    model : path, optional
        A saved model or the result of a fit, whose centres divide the search instead.
    probes : int, optional
        The most clusters that a row visits. This is faster, and may miss duplicates.
    seed : int
        Of the fit. It changes the result only with ``probes``.
    nan_policy : {"raise", "omit"}, optional
        Omitted rows are kept and match nothing, as zero rows do. By default the model's, or "raise".
    backend : {"auto", "cpu", "cuda"}
    scratch : path or URL, optional
        A folder that every worker can write to, with room for a copy of all the rows. By default the
        temporary folder of this machine.

    Returns
    -------
    pandas.DataFrame for rows in memory, otherwise dask.dataframe.DataFrame
        In input order: ``id``, ``keep``, ``duplicate_of``, ``similarity``, ``reference`` if there are any,
        and the kept columns. ``duplicate_of`` is the id of the most similar earlier kept row, and of
        the first in a tie. A Dask frame reads the matches from the scratch folder until this process ends.
    """
    fitted = None if model is None else read_model(Location(model))
    opener = partial(open_data, X, _fitted=fitted.features if fitted else None)
    if prefer is None or isinstance(X, Dataset):
        dataset = opener()
        preferred = None if prefer is None else Precedence.among_kept(dataset, prefer)
    else:
        dataset, preferred = open_preferring(opener, (), prefer)
    query = DuplicateQuery(dataset, threshold, n_clusters, fitted, probes, nan_policy, seed)
    listed = [] if against is None else against if isinstance(against, list | tuple) else [against]
    corpus = Corpus(dataset, [open_data(each, _fitted=dataset.features) for each in listed], preferred)
    folder = Location(scratch or tempfile.gettempdir()) / f"daskkm-duplicates-{uuid.uuid4().hex}"
    with ExitStack() as cleanup:
        cleanup.callback(folder.remove)
        folder.make_folder()
        search = search_duplicates(Workspace(folder, backend, current_client()), query, corpus)
        verdicts, edges = search.verdicts, search.block_edges.tolist()
        if dataset.in_memory:
            with closing(verdicts.columns):
                frame = to_pandas(verdicts.read(0, edges[-1]))
            return with_index(frame, dataset.index)
        atexit.register(cleanup.pop_all().close)
    return lazy_frame(verdicts.read, edges, verdicts.schema)
