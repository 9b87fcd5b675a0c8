"""What rank 0 shows: a progress bar on a terminal, and a line now and then in a log."""

import contextlib
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from shardweave.cli.runs import Metrics
from shardweave.report.units import size

_SECONDS_BETWEEN_LINES = 10


class _Console(Console):
    """Goes quiet when its reader has gone, where rich's own console would end the process."""

    def on_broken_pipe(self) -> None:
        with contextlib.suppress(SystemExit):
            super().on_broken_pipe()


class Display:
    """A run's messages and progress. Every rank has one, but it prints only if `is_shown`."""

    def __init__(self, is_shown: bool, steps: int) -> None:
        self._console = _Console(
            quiet=not is_shown, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        columns = (
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
        )
        self.bar = Progress(
            *columns, console=self._console, disable=not (is_shown and self._console.is_terminal)
        )
        self._task = self.bar.add_task("", total=steps)
        self._steps, self._last_line = steps, -float("inf")

    def say(self, text: object) -> None:
        self._console.print(str(text))

    def show(self, row: Metrics) -> None:
        """Advance the bar. A skipped or an evaluated step always gets a line as well."""
        loss = "not finite, skipped" if row["skipped"] else f"{row['loss']:.4f}"
        speed, memory = row["tokens_per_second"], size(row["peak_memory_bytes"])
        status = f"loss {loss}  {speed:,.0f} tokens/s  {memory}"
        self.bar.update(self._task, completed=row["step"], description=status)
        is_due = self.bar.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
        if row.get("held_out_loss") is not None:
            status += f"  held-out loss {row['held_out_loss']:.4f}"
        if is_due or row["skipped"] or "held_out_loss" in row:
            self.say(f"step {row['step']}/{self._steps}  {status}")
            self._last_line = time.monotonic()
