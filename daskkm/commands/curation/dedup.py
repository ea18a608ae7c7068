"""``daskkm dedup``."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from daskkm.commands.curation.workspace import CommandWorkspace
from daskkm.commands.execution import Command, CommandRun, open_input
from daskkm.commands.models import describe_model, open_model_and_input
from daskkm.commands.record import Record, describe_data
from daskkm.curation.duplicates.corpus import Corpus, open_preferring, open_reference
from daskkm.curation.duplicates.driver import search_duplicates
from daskkm.curation.duplicates.query import DuplicateQuery
from daskkm.curation.duplicates.results import DuplicateCounts, write_verdicts
from daskkm.files.digests import digest
from daskkm.files.locations import redact
from daskkm.inputs.opened import Dataset
from daskkm.inputs.row_columns import RowColumns
from daskkm.job import INPUT_KEYS, Count, DataJob, Number, Paths, Text, Whole
from daskkm.report.charts import short_number
from daskkm.report.document import Figure, LinePlot, Listing, render_page

DUPLICATES = "duplicates.parquet"
_SHOWN_COLUMNS = 3  # of each row of an example: its id and the first kept ones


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
            open_reference(partial(_open_with, job, path), job.model_dump(include={*INPUT_KEYS}), dataset)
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
            outcome += f"; {_capped(run.record)}"
        run.report(partial(_render, counts, self._corpus, search.verdicts.columns))
        return outcome


def _open_with(job: DedupJob, path: str, options: Mapping[str, object]) -> Dataset:
    return open_input(job.model_copy(update={**options, "input": path}))


def _capped(record: Record) -> str:
    audit = record["audit"]
    share = f" (about {audit['missed'] / audit['duplicates']:.1%})" if audit["duplicates"] else ""
    return (
        f"capped at {record['parameters']['probes']} probe(s), the search missed {audit['missed']:,} of the "
        f"{audit['duplicates']:,} duplicate(s) among {audit['rows']:,} random rows{share}"
    )


def _render(counts: DuplicateCounts, corpus: Corpus, columns: RowColumns, record: Record) -> str:
    n_rows, search, n_duplicates = record["input"]["rows"], record["search"], record["duplicates"]
    method = "as if all pairs were compared" if record["exact"] else _capped(record)
    figures = [
        Figure("Duplicates", f"{n_duplicates:,}", f"{n_duplicates / n_rows:.2%} of the rows, {method}"),
        Figure("Kept", f"{n_rows - n_duplicates:,}", f"{record['omitted_rows']:,} of them omitted or zero"),
        Figure("Threshold", repr(record["parameters"]["threshold"]), "cosine similarity"),
        Figure("Comparisons", short_number(search["comparisons"]), f"in {search['n_clusters']:,} cluster(s)"),
    ]
    note = (
        "The duplicates that are at least this similar to their match. A higher threshold needs a new search."
    )
    dropped = [[repr(level), count, f"{count / n_rows:.2%}"] for level, count in counts.by_threshold.items()]

    names = columns.schema.names[:_SHOWN_COLUMNS]
    examples: list[list[Any]] = []
    for row, position, similarity in counts.examples:
        # A match goes below its duplicate, since two texts side by side do not fit a phone.
        number, match = corpus.locate(position)
        if number < len(corpus.references):
            (match_id,) = corpus.references[number].row_columns.take([match])["id"].to_pylist()
            below = [f"matches reference {number}", match_id, *[""] * (len(names) - 1)]
        else:
            below = ["matches", *columns.take([match]).select(names).to_pylist()[0].values()]
        examples += [[similarity, *columns.take([row]).select(names).to_pylist()[0].values()], below]
    hint = "" if len(names) > 1 else " Pass --keep to see their text."
    panels: list[LinePlot | Listing] = [
        LinePlot(
            "Duplicates by similarity",
            note,
            list(counts.by_threshold),
            list(counts.by_threshold.values()),
            "Similarity",
        ),
        Listing("By similarity", "", ["At least", "Duplicates", "Share"], dropped, wide=False),
        Listing(
            "Example pairs", f"From the least similar to the most.{hint}", ["Similarity", *names], examples
        ),
    ]
    return render_page("Duplicates", record, figures, panels if n_duplicates else [])
