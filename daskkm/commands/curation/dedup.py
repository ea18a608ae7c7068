"""``daskkm dedup``."""

from __future__ import annotations

from functools import partial

from daskkm.commands.curation.workspace import CommandWorkspace
from daskkm.commands.frame import Command, CommandRun, open_input
from daskkm.commands.models import describe_model, open_model_and_input
from daskkm.commands.record import Record, describe_data
from daskkm.curation.duplicates.driver import search_duplicates
from daskkm.curation.duplicates.query import DuplicateQuery
from daskkm.curation.duplicates.results import DuplicateCounts, write_verdicts
from daskkm.inputs.row_columns import RowColumns
from daskkm.job import Count, DataJob, Number, Text, Whole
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


class DedupCommand(Command):
    job_kind = DedupJob
    results = (DUPLICATES, "report.html")

    def __init__(self, job: DedupJob) -> None:
        if job.model is None:
            model, dataset = None, open_input(job)
            self.inputs = dataset.locations
        else:
            model, dataset, self.inputs = open_model_and_input(job, job.model)
        self._query = DuplicateQuery(
            dataset, job.threshold, job.n_clusters, model, job.probes, job.nan_policy, job.seed
        )
        parameters = job.model_dump(include={"threshold", "n_clusters", "probes", "seed"}) | {
            "model": model and describe_model(model, job)["model"],
            "nan_policy": self._query.nan_policy,
        }
        self.request = describe_data(job, dataset, parameters)

    def carry_out(self, run: CommandRun) -> str:
        query, space = self._query, CommandWorkspace(run)
        search = search_duplicates(space, query)
        parts, counts = write_verdicts(space, search, query.threshold)
        run.publish_from_scratch(DUPLICATES, parts.folder, parts.named())

        n_rows, n_duplicates = int(search.block_edges[-1]), counts.by_threshold[query.threshold]
        run.record |= {
            "duplicates": n_duplicates,
            "duplicates_by_threshold": {repr(level): count for level, count in counts.by_threshold.items()},
            "omitted_rows": n_rows - search.n_usable,
            "exact": query.probes is None,
            "search": {
                "n_clusters": search.n_clusters,
                "visits": search.n_visits,
                "comparisons": search.n_comparisons,
            },
        }
        outcome = f"{n_duplicates:,} of {n_rows:,} rows are duplicates ({n_duplicates / n_rows:.2%})"
        if run.record["omitted_rows"]:
            outcome += f"; {run.record['omitted_rows']:,} omitted or zero row(s) are kept and match nothing"
        if query.probes is not None:
            run.record["audit"] = {
                "rows": len(search.audited),
                "duplicates": search.n_audited_duplicates,
                "missed": search.n_audited_duplicates - counts.n_audited_found,
            }
            outcome += f"; {_capped(run.record)}"
        run.report(partial(_render, counts, search.verdicts.columns))
        return outcome


def _capped(record: Record) -> str:
    audit = record["audit"]
    share = f" (about {audit['missed'] / audit['duplicates']:.1%})" if audit["duplicates"] else ""
    return (
        f"capped at {record['parameters']['probes']} probe(s), the search missed {audit['missed']:,} of the "
        f"{audit['duplicates']:,} duplicate(s) among {audit['rows']:,} random rows{share}"
    )


def _render(counts: DuplicateCounts, columns: RowColumns, record: Record) -> str:
    n_rows, search, n_duplicates = record["input"]["rows"], record["search"], record["duplicates"]
    method = "as if all pairs were compared" if record["exact"] else _capped(record)
    figures = [
        Figure("Duplicates", f"{n_duplicates:,}", f"{n_duplicates / n_rows:.2%} of the rows, {method}"),
        Figure("Kept", f"{n_rows - n_duplicates:,}", f"{record['omitted_rows']:,} of them omitted or zero"),
        Figure("Threshold", repr(record["parameters"]["threshold"]), "cosine similarity"),
        Figure("Comparisons", short_number(search["comparisons"]), f"in {search['n_clusters']:,} cluster(s)"),
    ]
    note = "To raise the threshold, filter duplicates.parquet by similarity. No new search is needed."
    dropped = [[repr(level), count, f"{count / n_rows:.2%}"] for level, count in counts.by_threshold.items()]

    names = columns.schema.names[:_SHOWN_COLUMNS]
    rows = columns.take([row for pair in counts.examples for row in pair[:2]]).select(names).to_pylist()
    # A match goes below its duplicate, since two texts side by side do not fit a phone.
    leads = [lead for _, _, similarity in counts.examples for lead in (similarity, "matches")]
    examples = [[lead, *row.values()] for lead, row in zip(leads, rows, strict=True)]
    hint = "" if len(names) > 1 else " Pass --keep to see their text."
    panels: list[LinePlot | Listing] = [
        LinePlot(
            "Rows dropped", note, list(counts.by_threshold), list(counts.by_threshold.values()), "Threshold"
        ),
        Listing("By threshold", "", ["Threshold", "Rows dropped", "Share"], dropped, wide=False),
        Listing(
            "Example pairs", f"From the least similar to the most.{hint}", ["Similarity", *names], examples
        ),
    ]
    return render_page("Duplicates", record, figures, panels if n_duplicates else [])
