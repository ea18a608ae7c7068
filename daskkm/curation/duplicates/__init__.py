"""Near-duplicate rows, with the answer of comparing all pairs."""
