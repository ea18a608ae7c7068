"""The plan of a whole job, as users see it."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from daskkm.engine.memory import Needs, WorkerPlan, format_size


@dataclass(frozen=True)
class Plan:
    """The block layout and every worker's memory. ``str`` gives a table."""

    backend: str
    n_rows: int
    n_features: int
    dtype: str
    n_blocks: int
    block_rows: int
    block_bytes: int
    data_bytes: int
    bytes_per_pass: int  # read again by each pass after the first
    workers: tuple[WorkerPlan, ...]

    @classmethod
    def of(cls, backend: str, needs: Needs, workers: tuple[WorkerPlan, ...]) -> Plan:
        layout = needs.layout
        again = 0
        for worker in () if needs.held else workers:
            size = worker.rows * layout.row_bytes
            for budget in filter(None, (worker.device, worker.host)):
                whole_blocks = budget.resident - budget.resident % max(needs.block, 1)
                size = 0 if size <= budget.resident else size - whole_blocks
            again += size
        shape = layout.n_rows, layout.n_features, layout.dtype.name
        blocks = layout.n_blocks, layout.block_rows, needs.block
        return cls(backend, *shape, *blocks, layout.n_rows * layout.row_bytes, again, workers)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "workers": [asdict(worker) for worker in self.workers]}

    def __str__(self) -> str:
        lines = [
            f"Data: {self.n_rows:,} x {self.n_features:,} {self.dtype}, {format_size(self.data_bytes)}",
            f"Blocks: {self.n_blocks:,} of up to {self.block_rows:,} rows ({format_size(self.block_bytes)})",
            f"Bytes per pass: {format_size(self.data_bytes)} read by the first, "
            f"{format_size(self.bytes_per_pass)} by each later one",
            f"Memory plan ({self.backend}):",
        ]
        for worker in self.workers:
            lines.append(
                f"  {worker.name}: {worker.rows:,} rows, limit {format_size(worker.limit)}, "
                f"threads: {worker.threads} computing, {worker.readers} reading"
                + (f", of which {worker.helpers} also sort and write" if worker.helpers else "")
            )
            for kind, budget in (("host", worker.host), ("device", worker.device)):
                if budget:
                    parts = (f"{use.replace('_', ' ')} {format_size(n)}" for use, n in asdict(budget).items())
                    lines.append(f"    {kind}: up to {format_size(budget.total)} ({', '.join(parts)})")
        return "\n".join(lines)
