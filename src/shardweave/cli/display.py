"""What rank 0 shows: a progress bar on a terminal, and a line now and then in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator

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

    def __init__(self, is_shown: bool) -> None:
        self._console = _Console(
            quiet=not is_shown, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._has_bar = is_shown and self._console.is_terminal
        self._last_line = time.monotonic()

    def say(self, text: object) -> None:
        self._console.print(str(text))
        self._last_line = time.monotonic()

    def _is_line_due(self) -> bool:
        return not self._has_bar and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES

    @contextlib.contextmanager
    def _bar(self, transient: bool) -> Iterator[Progress]:
        columns = (
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
        )
        bar = Progress(
            *columns, console=self._console, transient=transient, disable=not self._has_bar
        )
        with bar if self._has_bar else contextlib.nullcontext():
            yield bar

    @contextlib.contextmanager
    def working(self, activity: str, total: int | None) -> Iterator[Callable[[int], None]]:
        """Gives a function that counts the records that are done."""
        done = 0

        def advance(records: int) -> None:
            nonlocal done
            done += records
            if self._has_bar:
                bar.update(task, completed=done)
            elif self._is_line_due():
                self.say(f"{activity}: {done:,}{f' of {total:,}' if total else ''} records")

        with self._bar(transient=True) as bar:
            task = bar.add_task(activity, total=total)
            yield advance

    @contextlib.contextmanager
    def training(self, done: int, steps: int) -> Iterator[Callable[[Metrics], None]]:
        """Gives a function that shows a step. A skipped or an evaluated one always gets a line."""

        def show(row: Metrics) -> None:
            status = _status(row)
            bar.update(task, completed=row["step"], description=status)
            if "held_out_loss" in row:
                status += f"  held-out loss {_number(row['held_out_loss'])}"
            is_first = row["step"] == done + 1 and not self._has_bar
            if is_first or self._is_line_due() or row["skipped"] or "held_out_loss" in row:
                self.say(f"step {row['step']}/{steps}  {status}")

        with self._bar(transient=False) as bar:
            task = bar.add_task("", total=steps, completed=done)
            yield show


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"


def _status(row: Metrics) -> str:
    outcome = f"loss {_number(row['loss'])}"
    if row["skipped"]:
        outcome += f", gradient norm {_number(row['gradient_norm'])}, skipped"
    parts = [outcome, f"{row['tokens_per_second']:,.0f} tokens/s"]
    if "model_flops_utilisation" in row:
        parts.append(f"MFU {row['model_flops_utilisation']:.1%}")
    return "  ".join([*parts, size(row["peak_memory_bytes"])])
