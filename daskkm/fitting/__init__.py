"""A whole fit or prediction on an open engine: what the estimator and the command line share."""

from daskkm.fitting.driver import Fit, fit, open_sample
from daskkm.fitting.parameters import Parameters
from daskkm.fitting.planning import check_features, check_fit, open_engine_for
from daskkm.fitting.prediction import label
from daskkm.fitting.progress import Progress

__all__ = [
    "Fit",
    "Parameters",
    "Progress",
    "check_features",
    "check_fit",
    "fit",
    "label",
    "open_engine_for",
    "open_sample",
]
