"""The scikit-learn face."""

from daskkm.estimator.kmeans import KMeans, load_model

__all__ = ["KMeans", "load_model"]
