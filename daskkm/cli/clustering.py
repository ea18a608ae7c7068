"""The flags of the commands that find and apply centres."""

from __future__ import annotations

import click

from daskkm.cli.base import (
    Flag,
    carry_out,
    data_options,
    exclude_option,
    input_argument,
    options,
    output_option,
    run_options,
    switch,
    value,
    worker_options,
)

_STARTS = "auto (the default), k-means++, hierarchical, 'k-means||', random"
_fit_options = options(
    value("--n-init", "N", "Starts, of which the best is kept.  [default: 1]"),
    value("--max-iter", "N", "Most iterations of one start.  [default: 300]"),
    value("--tol", "T", "Stop at this centre shift, relative to the variance.  [default: auto]"),
    value("--seed", "S", "Makes the result repeatable.  [default: drawn, and recorded]"),
    value("--metric", "euclidean|cosine", "The distance.  [default: euclidean]"),
    switch("--standardize", "Give each feature mean 0 and variance 1 first."),
    value("--sample-size", "ROWS|SHARE", "Fit on a uniform sample (1e6, 0.1, 10%), then label every row."),
    exclude_option,
)
_label_options = options(
    value("--label-format", "zarr|parquet|geotiff", "Format of the labels.  [default: zarr]"),
)


@click.command()
@input_argument
@value("-k --n-clusters", "K", "Number of clusters.  [required, unless --init gives them]")
@output_option
@value("--init", "NAME|PATH", f"{_STARTS}, a .npy of centres, or an earlier result or model.")
@_fit_options
@value("--balance", "B", "Keep each cluster's size within a factor B of the mean; 1 for equal sizes.")
@value("--levels", "A,B,...", "Coarser levels above the clusters, such as 100,10.")
@data_options
@_label_options
@worker_options
@run_options
def fit(**flags: Flag) -> None:
    """Cluster the rows of INPUT.

    INPUT is one or more paths, globs or URLs: Zarr, .npy, Parquet, CSV, Lance, Delta, HDF5 and more. With no
    worker flag, each GPU of this machine gets a worker; without a GPU, the command's own threads compute.
    """
    carry_out("fit", flags)


@click.command()
@click.argument("model")
@input_argument
@output_option
@value("--top", "N", "Also write each row's N nearest centres, with their distances.")
@value("--metric", "euclidean|cosine", "The distance to bare centres.  [default: euclidean]")
@data_options
@_label_options
@worker_options
@run_options
def predict(**flags: Flag) -> None:
    """Label the rows of INPUT by a saved model.

    MODEL is a model.npz, the output folder of a fit, or a .npy file of centres.
    """
    carry_out("predict", flags)


@click.command()
@input_argument
@value("-k --n-clusters", "A,B,...|A:B", "Such as 4,8,16 or 2:12.", required=True)
@output_option
@value("--init", "NAME", f"One of {_STARTS}.")
@_fit_options
@data_options
@worker_options
@run_options
def sweep(**flags: Flag) -> None:
    """Fit several numbers of clusters, and compare them.

    All the fits share each read of INPUT. Each model is saved, and the report plots the measures against k.
    """
    carry_out("sweep", flags)


COMMANDS = (fit, predict, sweep)
