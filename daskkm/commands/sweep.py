"""``daskkm sweep``."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from functools import partial

import pyarrow as pa

from daskkm import fitting
from daskkm.commands.curation.results import Exclusion
from daskkm.commands.execution import Command, CommandRun, open_input
from daskkm.commands.fit import parameters_of, with_nan_policy
from daskkm.commands.label_outputs import record_omissions
from daskkm.commands.record import Record, describe_data
from daskkm.engine import BaseEngine
from daskkm.files.locations import write_atomic
from daskkm.fitting.sweep import MeasuredFit, sweep, sweep_footprint
from daskkm.job import SweepJob
from daskkm.outputs.labels import parquet_bytes
from daskkm.outputs.model import save_model
from daskkm.report.document import Figure, LinePlot, Listing, render_page
from daskkm.report.features import listing
from daskkm.report.run import labelled_rows
from daskkm.report.sample import Sampler

# Column: its title in the report, how to read it, and how the best value is found.
_MEASURES = {
    "inertia": ("Inertia", "It falls with k. Look for a bend, after which more clusters gain little.", None),
    "silhouette": ("Silhouette", "Higher is better: rows lie nearer their own centre than the next.", max),
    "davies_bouldin": ("Davies-Bouldin index", "Lower is better: clusters are tight and far apart.", min),
    "imbalance": ("Imbalance", "1 means equal sizes. An index's search time grows with it.", None),
}


class SweepCommand(Command):
    job_kind = SweepJob

    def __init__(self, job: SweepJob) -> None:
        dataset, largest = open_input(job), parameters_of(job, n_clusters=job.n_clusters[-1])
        fitting.check_fit(dataset.values, largest)
        request = describe_data(job, dataset, largest.to_json() | {"n_clusters": job.n_clusters})
        self._exclusion = Exclusion.open(job, job.exclude, request["input"], dataset.row_columns)
        self.request, self.inputs = (
            self._exclusion.added_to(request),
            [*dataset.locations, *self._exclusion.folders],
        )
        self.results = ["sweep.parquet", "report.html", *(f"k-{k}" for k in job.n_clusters)]
        self._nan_policy = largest.nan_policy
        self._dataset, largest = self._exclusion.applied_to(dataset, largest)
        self._fits = [replace(largest, n_clusters=n_clusters) for n_clusters in job.n_clusters]

    def carry_out(self, run: CommandRun) -> str:
        dataset, seed = self._dataset, run.seed()
        fits = [replace(each, seed=seed) for each in self._fits]
        numbers = itertools.count(1)

        def on_pass(read: BaseEngine, n_running: int) -> None:
            run.display.expect(read.shape[0], read.row_bytes)
            run.phase("sweeping", f"pass {next(numbers)}, for {n_running} of {len(fits)} values of k")

        with run.engine_for(dataset, fits[-1], [sweep_footprint(dataset, fits)]) as engine:
            observer = Sampler.for_dataset(dataset, engine.shape, self._exclusion.selection)
            found = sweep(engine, dataset, fits, run.scratch(), on_pass, observer)
        for n_clusters, each in found.items():
            model = with_nan_policy(each.fit.model, self._nan_policy)
            save_model(model, run.begin() / f"k-{n_clusters}" / "model.npz")
        rows = [_row(each) for each in found.values()]
        table = pa.Table.from_pylist(rows).select(["k", *_MEASURES])
        write_atomic(run.begin() / "sweep.parquet", parquet_bytes(table))
        run.record |= {
            "fits": [{key: row[key] for key in ("k", "inertia", "n_iter", "converged")} for row in rows],
            "resumed": any(each.fit.resumed for each in found.values()),
        }
        first = found[fits[0].n_clusters].fit
        features = record_omissions(run, first.model, first.labelling, dataset)
        run.report(partial(_render, rows, [listing(features, first.model)] if features else []))
        run.console.print(f"{'k':>8}" + "".join(f"{name:>16}" for name in _MEASURES))
        for row in rows:
            run.console.print(f"{row['k']:8}" + "".join(f"{row[name]:16.6g}" for name in _MEASURES))
        best = _best(rows, "silhouette")
        return f"{len(rows)} model(s)" + (f"; the silhouette is highest at k = {best}" if best else "")


def _row(measured: MeasuredFit) -> Record:
    model = measured.fit.model
    return {
        "k": len(model.centers),
        "inertia": model.inertia,
        "silhouette": measured.silhouette,
        "davies_bouldin": measured.davies_bouldin,
        "imbalance": measured.imbalance,
        "n_iter": model.n_iter,
        "converged": model.converged,
    }


def _best(rows: list[Record], measure: str) -> int | None:
    choose = _MEASURES[measure][2]
    defined = [row for row in rows if math.isfinite(row[measure])]
    return choose(defined, key=lambda row: row[measure])["k"] if choose and defined else None


def _render(rows: list[Record], last: list[Listing], record: Record) -> str:
    values = [row["k"] for row in rows]
    figures = [Figure("Values of k", str(len(rows)), f"from {values[0]:,} to {values[-1]:,}")]
    panels: list[LinePlot | Listing] = []
    for measure, (title, note, _) in _MEASURES.items():
        best = _best(rows, measure)
        panels.append(LinePlot(title, note, values, [row[measure] for row in rows], "k", best))
        if best is not None:
            figures.append(Figure(title, f"k = {best:,}", "is best"))
    columns = ["k", *(title for title, _, _ in _MEASURES.values()), "Iterations", "Converged"]
    cells = [
        [*(row[key] for key in ("k", *_MEASURES, "n_iter")), "yes" if row["converged"] else "no"]
        for row in rows
    ]
    panels.append(Listing("All fits", f"Each model is in a folder such as k-{values[0]}.", columns, cells))
    figures.append(
        labelled_rows(record["input"]["rows"] - record["omitted_rows"], record["omitted_rows"], record)
    )
    return render_page("Choosing k", record, figures, [*panels, *last])
