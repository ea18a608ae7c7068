"""Kept so that estimators pickled in format version 1 still load."""
