"""Write an input for the guides to segments and topics. Nothing is downloaded."""

import argparse
import inspect
from pathlib import Path

import numpy as np
import pandas as pd


def customers(path, n_rows=20_000):
    """Generated customers of four kinds. One in 200 has no recorded basket."""
    rng = np.random.default_rng(0)
    columns = ["orders_a_year", "basket_value", "days_since_order", "discount_share"]
    kinds = np.array([[40, 35, 10, 0.1], [5, 220, 60, 0.05], [14, 45, 40, 0.7], [2, 50, 320, 0.2]])
    typical = rng.choice(kinds, n_rows, p=[0.25, 0.15, 0.25, 0.35])
    frame = pd.DataFrame((typical * rng.lognormal(0, 0.12, typical.shape)).round(2), columns=columns)
    frame.loc[199::200, "basket_value"] = np.nan
    frame.insert(0, "customer", [f"C{number:06}" for number in range(n_rows)])
    frame.insert(1, "country", rng.choice(["DE", "FR", "NL"], n_rows))
    frame.to_parquet(path)


def sentences(path):
    """The first line of each docstring in scipy.stats, .signal and .linalg, embedded by TF-IDF and SVD."""
    from scipy import linalg, signal, stats
    from sklearn.decomposition import TruncatedSVD
    from sklearn.feature_extraction.text import TfidfVectorizer

    texts = {
        f"{module.__name__}.{name}": text.strip().splitlines()[0]
        for module in (stats, signal, linalg)
        for name in module.__all__
        if (text := inspect.getdoc(getattr(module, name)))
    }
    counts = TfidfVectorizer(stop_words="english").fit_transform(texts.values())
    vectors = TruncatedSVD(48, random_state=0).fit_transform(counts).astype(np.float32)
    frame = pd.DataFrame({"id": list(texts), "text": list(texts.values()), "embedding": list(vectors)})
    frame[vectors.any(axis=1)].to_parquet(path, index=False)  # some lines have only stop words


if __name__ == "__main__":
    writers = {writer.__name__: writer for writer in (customers, sentences)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=writers)
    parser.add_argument("path", type=Path)
    arguments = parser.parse_args()
    arguments.path.parent.mkdir(parents=True, exist_ok=True)
    writers[arguments.kind](arguments.path)
    print(f"Wrote {arguments.path}")
