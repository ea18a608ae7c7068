"""Estimators pickled in format version 1 name this module."""

from daskkm.outputs.model import Model

__all__ = ["Model"]
