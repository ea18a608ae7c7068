"""The flags of the commands that partition, de-duplicate, sample and export rows."""

from __future__ import annotations

import click

from daskkm.cli.base import (
    Flag,
    carry_out,
    data_options,
    exclude_option,
    input_argument,
    output_option,
    run_options,
    value,
    worker_options,
)


@click.command()
@click.argument("model")
@input_argument
@output_option
@value("--metric", "euclidean|cosine", "The distance to bare centres.  [default: euclidean]")
@exclude_option
@data_options
@worker_options
@run_options
def partition(**flags: Flag) -> None:
    """Write the rows of INPUT to Parquet, grouped by cluster.

    MODEL is a model.npz, the output folder of a fit, or a .npy file of centres.
    """
    carry_out("partition", flags)


@click.command()
@input_argument
@value("--threshold", "T", "The least cosine similarity of a duplicate.", required=True)
@output_option
@value("--against", "REF...", "Also drop the rows that match a row of REF. Repeatable.")
@value("--prefer", "COLUMN", "Of rows that are alike, keep the one with the highest value in COLUMN.")
@value("-k --n-clusters", "K", "Clusters to search by.  [default: by the row count]")
@value("--model", "MODEL", "Search by the centres of this model or result, and fit none.")
@value("--probes", "N", "Let a row visit at most N clusters. This is faster, and may miss duplicates.")
@value("--seed", "S", "Of the fit. It changes the result only with --probes.  [default: 0]")
@data_options
@worker_options
@run_options
def dedup(**flags: Flag) -> None:
    """Find the rows of INPUT that nearly repeat an earlier row that is kept.

    The answer is that of comparing all pairs, whatever the clusters.
    """
    carry_out("dedup", flags)


@click.command()
@click.argument("result")
@value("--size", "N", "Number of rows to pick.", required=True)
@output_option
@value("--pick", "random|nearest|farthest", "Which rows of each cluster.  [default: random]")
@exclude_option
@value("--seed", "S", "Makes a random pick repeatable.  [default: drawn, and recorded]")
@worker_options
@run_options
def sample(**flags: Flag) -> None:
    """Pick rows with equal shares for the clusters.

    RESULT is the output folder of a fit or a prediction.
    """
    carry_out("sample", flags)


@click.command()
@input_argument
@value("--select", "RESULT...", "Take the rows that this result retains. Repeatable.", required=True)
@output_option
@value("--partition-by", "COLUMN", "Write a folder for each value of COLUMN, such as label.")
@data_options
@worker_options
@run_options
def export(**flags: Flag) -> None:
    """Write the selected rows of INPUT to Parquet, with all their columns.

    A dedup retains its kept rows and a sample its chosen ones. A fit or a prediction retains all rows, and
    adds their label and distance.
    """
    carry_out("export", flags)


COMMANDS = (partition, dedup, sample, export)
