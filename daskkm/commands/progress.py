"""Shows how a run advances, as a live bar on a terminal or else as plain lines, and times its phases."""

from __future__ import annotations

from collections import defaultdict
from time import monotonic
from typing import Self

import rich.progress
from rich.console import Console

from daskkm.fitting import Progress

HEARTBEAT_SECONDS = 30  # between plain lines within one long pass
COMPILING = "compiling kernels, which later runs will reuse"


def plain_console() -> Console:
    """Prints to standard output, and takes no markup from paths and names."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


class Display:
    """Takes the events of a fit (``on_event``), other steps (``phase``) and the engine's ``on_rows``."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._n_rows = self._row_bytes = self._fitted_rows = self._restarts = 1
        self._phase = self._title = ""
        self._is_compiling = self._has_compiled = False
        self.phase_seconds: dict[str, float] = defaultdict(float)
        self._figures = ""
        self._rows_done = 0
        self._event_time = self._pass_time = self._rows_time = self._line_time = monotonic()
        self._bar = rich.progress.Progress(
            rich.progress.SpinnerColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=20),  # last, as the part that shrinks in a narrow window
            console=console,
            transient=True,
        )
        self._task = self._bar.add_task("", total=1)

    def expect(self, n_rows: int, row_bytes: int) -> None:
        """Set the size of the coming passes."""
        self._n_rows, self._row_bytes = n_rows, row_bytes
        self.expect_fit(None, 1)

    def expect_fit(self, sampled_rows: int | None, restarts: int) -> None:
        self._fitted_rows, self._restarts = sampled_rows or self._n_rows, restarts

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.charge_phase()
        if self._console.is_interactive:
            self._bar.stop()

    def phase(self, name: str, detail: str = "", figures: str = "") -> None:
        """Show that a phase has begun or advanced. Its seconds go into run.json under ``name``."""
        self.charge_phase()
        self._phase, self._title, self._figures = name, f"{name} {detail}".rstrip(), figures
        self._pass_time, self._rows_done = monotonic(), 0
        self._show(figures, line=True)

    def on_event(self, event: Progress) -> None:
        detail = figures = ""
        if event.total:
            detail = f"{event.iteration}/{event.total}"
            if self._restarts > 1:
                detail += f" (start {event.restart + 1}/{self._restarts})"
        if event.seconds is not None:
            iterations_left = event.total * (self._restarts - event.restart) - event.iteration
            name = "inertia" if self._fitted_rows == self._n_rows else "sample inertia"
            figures = (
                f"{name} {event.inertia:.7g}  {self._rate(self._fitted_rows, event.seconds)}"
                f"  at most {_clock(iterations_left * event.seconds)} left"
            )
        self.phase(event.phase, detail, figures)

    def on_compiling(self, is_compiling: bool) -> None:
        """May be called from any thread."""
        self._is_compiling = is_compiling
        if self._console.is_interactive:
            self._show(self._figures, line=False)
        elif is_compiling and not self._has_compiled:
            self._console.print(COMPILING)
        self._has_compiled = True

    def on_rows(self, done: int) -> None:
        now = monotonic()
        if done < self._rows_done:  # another pass of the same phase
            self._pass_time = self._rows_time
        self._rows_done, self._rows_time = done, now
        if not self._phase or not done:
            return
        seconds = now - self._pass_time
        left = _clock(seconds * max(self._pass_rows - done, 0) / done)
        figures = f"{done / self._pass_rows:.0%} of a pass  {self._rate(done, seconds)}  {left} left in it"
        overdue = now - self._line_time >= HEARTBEAT_SECONDS
        self._show(self._figures or figures if self._console.is_interactive else figures, line=overdue)

    @property
    def _pass_rows(self) -> int:
        return self._fitted_rows if self._phase in ("seeding", "iterating") else self._n_rows

    def _rate(self, rows: int, seconds: float) -> str:
        return f"{round(rows * self._row_bytes / max(seconds, 1e-9) / 1e9, 3):g} GB/s"

    def charge_phase(self) -> None:
        """Bring ``phase_seconds`` up to date."""
        now = monotonic()
        if self._phase:
            self.phase_seconds[self._phase] += now - self._event_time
        self._event_time = now

    def _show(self, figures: str, line: bool) -> None:
        text = f"{self._title}  {COMPILING if self._is_compiling else figures}".strip()
        if self._console.is_interactive:
            self._bar.update(self._task, description=text, completed=self._rows_done / self._pass_rows)
        elif line:
            self._line_time = monotonic()
            self._console.print(text)
