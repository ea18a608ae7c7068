"""The report of a search for duplicates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from daskkm.curation.duplicates.corpus import Corpus
from daskkm.curation.duplicates.results import DuplicateCounts
from daskkm.inputs.row_columns import RowColumns
from daskkm.report.charts import short_number
from daskkm.report.document import Figure, LinePlot, Listing, render_page

_SHOWN_COLUMNS = 3  # of each row: its id and the first kept ones


def capped_search(record: Mapping[str, Any]) -> str:
    audit = record["audit"]
    share = f" (about {audit['missed'] / audit['duplicates']:.1%})" if audit["duplicates"] else ""
    return (
        f"capped at {record['parameters']['probes']} probe(s), the search missed {audit['missed']:,} of the "
        f"{audit['duplicates']:,} duplicate(s) among {audit['rows']:,} random rows{share}"
    )


def render_duplicates(
    counts: DuplicateCounts, corpus: Corpus, columns: RowColumns, record: Mapping[str, Any]
) -> str:
    n_rows, search, n_duplicates = record["input"]["rows"], record["search"], record["duplicates"]
    method = "as if all pairs were compared" if record["exact"] else capped_search(record)
    figures = [
        Figure("Duplicates", f"{n_duplicates:,}", f"{n_duplicates / n_rows:.2%} of the rows, {method}"),
        Figure("Kept", f"{n_rows - n_duplicates:,}", f"{record['omitted_rows']:,} of them omitted or zero"),
        Figure("Threshold", repr(record["parameters"]["threshold"]), "cosine similarity"),
        Figure("Comparisons", short_number(search["comparisons"]), f"in {search['n_clusters']:,} cluster(s)"),
    ]

    def shares(title: str, note: str, kind: str, found: Sequence[tuple[str, int]], wide: bool) -> Listing:
        rows = [[name, f"{count:,}", f"{count / n_rows:.2%}"] for name, count in found]
        return Listing(title, note, [kind, "Duplicates", "Share of the rows"], rows, wide, numeric=(1, 2))

    panels: list[LinePlot | Listing] = []
    if references := record["parameters"]["against"]:
        losses = [(f"reference {at}: {path}", counts.by_reference[at]) for at, path in enumerate(references)]
        losses.append(("the input itself", n_duplicates - sum(counts.by_reference)))
        note = "A duplicate counts for the place of its most similar match."
        panels.append(shares("Losses by reference", note, "The match is in", losses, True))
    if n_duplicates:
        levels = counts.by_threshold
        note = "Those at least this similar to their match. Another threshold needs a new search."
        panels += [
            LinePlot("Duplicates by similarity", note, list(levels), list(levels.values()), "Similarity"),
            shares(
                "By similarity", "", "At least", [(repr(level), levels[level]) for level in levels], False
            ),
            *_groups_and_pairs(counts, corpus, columns),
        ]
    return render_page("Duplicates", record, figures, panels)


def _rows_at(columns: RowColumns, rows: Sequence[int]) -> pa.Table:
    """In the order given. They are read forwards, and rows that lie close together at once."""
    wanted, order = np.unique(np.asarray(rows, np.int64), return_inverse=True)
    runs = np.split(wanted, np.flatnonzero(np.diff(wanted // 4096)) + 1) if len(wanted) else []
    pieces = [columns.read(int(run[0]), int(run[-1]) + 1).take(run - run[0]) for run in runs]
    return pa.concat_tables([columns.schema.empty_table(), *pieces]).take(order)


def _groups_and_pairs(counts: DuplicateCounts, corpus: Corpus, columns: RowColumns) -> list[Listing]:
    names = columns.schema.names[:_SHOWN_COLUMNS]
    pairs = [(row, match) for row, match, _ in counts.examples] + [group[1:] for group in counts.groups]
    wanted = {corpus.first_position + row for row, _ in pairs} | {match for _, match in pairs}
    cells: dict[int, list[object]] = {}
    for number, dataset in enumerate(corpus.datasets):  # each is read once, forwards
        positions = [position for position in wanted if corpus.locate(position)[0] == number]
        is_input = number == len(corpus.references)
        table = _rows_at(
            columns if is_input else dataset.row_columns, [corpus.locate(at)[1] for at in positions]
        )
        for position, row in zip(positions, table.to_pylist(), strict=True):
            row["id"] = str(row["id"]) if is_input else f"{row['id']} of reference {number}"
            cells[position] = [row.get(name) for name in names]

    # A match and its duplicate go one below the other, since two texts side by side do not fit a phone.
    groups: list[list[object]] = []
    for size, row, match in counts.groups:
        groups += [[f"{size:,}", *cells[match]], ["such as", *cells[corpus.first_position + row]]]
    examples: list[list[object]] = []
    for row, match, similarity in counts.examples:
        examples += [[similarity, *cells[corpus.first_position + row]], ["matches", *cells[match]]]
    hint = "" if len(names) > 1 else " Pass --keep to see their text."
    note = f"The kept rows with the most duplicates, each above the first of those.{hint}"
    return [
        Listing("Largest groups", note, ["Duplicates", *names], groups, numeric=(0,), is_paired=True),
        Listing(
            "Example pairs",
            f"From the least similar to the most.{hint}",
            ["Similarity", *names],
            examples,
            is_paired=True,
        ),
    ]
