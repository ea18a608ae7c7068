"""The benchmark data sets. The first five are from the k-means study in ogrisel/cursor-sandbox."""

from dataclasses import dataclass

import numpy as np

RUN_ROWS = 8192
ITERATIONS = 12


@dataclass(frozen=True)
class Workload:
    n_clusters: int
    n_features: int
    n_rows: int
    seed: int
    n_means: int = 0  # none: plain noise
    spread: float = 1.0
    grid: float | None = None
    given_inertia: float | None = None  # per row, after 12 iterations from the given start
    seeded_inertia: float | None = None  # per row, after seeding and 12 iterations

    @property
    def name(self):
        return f"k{self.n_clusters}-d{self.n_features}"

    def runs(self):
        """The float32 rows, a few at a time."""
        rng = np.random.default_rng(self.seed)
        means = rng.standard_normal((self.n_means, self.n_features)).astype(np.float32) * self.spread
        for start in range(0, self.n_rows, RUN_ROWS):
            n_rows = min(RUN_ROWS, self.n_rows - start)
            run = rng.standard_normal((n_rows, self.n_features)).astype(np.float32)
            if self.n_means:
                run += means[rng.integers(0, self.n_means, n_rows)]
            yield run if self.grid is None else np.round(run / self.grid) * np.float32(self.grid)

    def rows(self):
        rows = np.empty((self.n_rows, self.n_features), np.float32)
        for index, run in enumerate(self.runs()):
            rows[index * RUN_ROWS : index * RUN_ROWS + len(run)] = run
        return rows

    def start_positions(self):
        """The rows that are the given start."""
        return np.random.default_rng(0).choice(self.n_rows, self.n_clusters, replace=False)


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload(3, 1000, 950_000, 101, given_inertia=998.8682, seeded_inertia=998.867),
        Workload(17, 180, 2_100_000, 102, given_inertia=176.5347, seeded_inertia=176.534),
        Workload(100, 32, 1_500_000, 103, given_inertia=25.9129, seeded_inertia=25.916),
        Workload(550, 6, 525_000, 104, given_inertia=1.02735, seeded_inertia=1.0249),
        Workload(3000, 2, 135_000, 105, 300, 4.0, 0.05, given_inertia=0.02419, seeded_inertia=0.01813),
        Workload(1024, 128, 500_000, 106, 2000, given_inertia=181.154),
    ]
}
OUT_OF_CORE = Workload(256, 128, 8_000_000, 107, 300)
