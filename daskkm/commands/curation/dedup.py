"""``daskkm dedup``."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from daskkm.commands.curation.results import DUPLICATES
from daskkm.commands.curation.workspace import CommandWorkspace
from daskkm.commands.execution import Command, CommandRun, open_input
from daskkm.commands.models import describe_model, open_model_and_input
from daskkm.commands.record import describe_data
from daskkm.curation.duplicates.corpus import Corpus, open_preferring, open_reference
from daskkm.curation.duplicates.driver import search_duplicates
from daskkm.curation.duplicates.query import DuplicateQuery
from daskkm.curation.duplicates.results import write_verdicts
from daskkm.files.digests import digest
from daskkm.files.locations import redact
from daskkm.inputs.opened import Dataset
from daskkm.job import INPUT_KEYS, Count, DataJob, Number, Paths, Text, Whole
from daskkm.report.duplicates import capped_search, render_duplicates


class DedupJob(DataJob):
    threshold: Number
    n_clusters: Count | None = None
    model: Text | None = None
    probes: Count | None = None
    seed: Whole = 0
    against: Paths | None = None
    prefer: Text | None = None


class DedupCommand(Command):
    job_kind = DedupJob
    results = (DUPLICATES, "report.html")

    def __init__(self, job: DedupJob) -> None:
        if job.model is None:
            model, dataset = None, open_input(job)
            self.inputs = dataset.locations
        else:
            model, dataset, self.inputs = open_model_and_input(job, job.model)
        preferred = None
        if job.prefer is not None:
            opener = partial(open_input, job, _fitted=model and model.features)
            dataset, preferred = open_preferring(opener, job.keep or (), job.prefer)
        self._query = DuplicateQuery(
            dataset, job.threshold, job.n_clusters, model, job.probes, job.nan_policy, job.seed
        )
        parameters = job.model_dump(include={"threshold", "n_clusters", "probes", "seed"}) | {
            "model": model and describe_model(model, job)["model"],
            "nan_policy": self._query.nan_policy,
        }
        paths = (job.against,) if isinstance(job.against, str) else job.against or ()
        references = [
            open_reference(
                partial(_open_with, job, path, dataset), job.model_dump(include={*INPUT_KEYS}), dataset
            )
            for path in paths
        ]
        self._corpus = Corpus(dataset, references, preferred)
        self.inputs = [*self.inputs, *(location for each in references for location in each.locations)]
        parameters |= {"against": list(map(redact, paths)) or None, "prefer": job.prefer}
        self.request = describe_data(job, dataset, parameters)
        if others := self._corpus.other_fingerprints():
            self.request["input"]["fingerprint"] = digest(self.request["input"]["fingerprint"], others)

    def carry_out(self, run: CommandRun) -> str:
        query, space = self._query, CommandWorkspace(run)
        search = search_duplicates(space, query, self._corpus)
        parts, counts = write_verdicts(space, search, query.threshold)
        run.publish_from_scratch(DUPLICATES, parts.folder, parts.named())

        n_rows, n_duplicates = int(search.block_edges[-1]), counts.by_threshold[query.threshold]
        run.record |= {
            "duplicates": n_duplicates,
            "duplicates_by_threshold": {repr(level): count for level, count in counts.by_threshold.items()},
            "duplicates_by_reference": counts.by_reference,
            "omitted_rows": n_rows - search.n_usable,
            "exact": query.probes is None,
            "search": {
                "n_clusters": search.n_clusters,
                "visits": search.n_visits,
                "comparisons": search.n_comparisons,
                "rounds": search.n_rounds,
            },
        }
        outcome = f"{n_duplicates:,} of {n_rows:,} rows are duplicates ({n_duplicates / n_rows:.2%})"
        if run.record["omitted_rows"]:
            outcome += f"; {run.record['omitted_rows']:,} omitted or zero row(s) are kept and match nothing"
        if search.audit is not None:
            run.record["audit"] = search.audit._asdict()
            outcome += f"; {capped_search(run.record)}"
        run.report(partial(render_duplicates, counts, self._corpus, search.verdicts.columns))
        return outcome


def _open_with(job: DedupJob, path: str, like: Dataset, options: Mapping[str, object]) -> Dataset:
    return open_input(job.model_copy(update={**options, "input": path}), _fitted=like.features)
