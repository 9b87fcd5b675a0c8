"""Where rank 0 sends a run's metrics: metrics.jsonl, the page of curves, and TensorBoard."""

from collections.abc import Sequence

from shardweave.cli.runs import Metrics, Run, write_atomically
from shardweave.report import curves
from shardweave.report.curves import Chart

_CHARTS = {
    "learning_rate": "Learning rate",
    "gradient_norm": "Gradient norm, before clipping",
    "tokens_per_second": "Tokens per second",
    "model_flops_utilisation": "Model FLOPs utilisation",
}


def _points(rows: Sequence[Metrics], name: str) -> list[tuple[int, float]]:
    """The held-out loss from before the first step is that of step 0."""
    points = [(row["step"], row.get(name)) for row in rows]
    if name == "held_out_loss" and rows:
        points.insert(0, (0, rows[0].get("initial_held_out_loss")))
    return [(step, value) for step, value in points if isinstance(value, int | float)]


class Reporter:
    """It is made once metrics.jsonl ends at the step that the run goes on from."""

    def __init__(self, run: Run, steps: int, tensorboard: bool) -> None:
        self._run, self._steps = run, steps
        self._rows = run.logged()
        self._board = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # TensorBoard drops what it has read before, so it shows just what metrics.jsonl holds.
            self._board = SummaryWriter(str(run.tensorboard), purge_step=0, flush_secs=10)
            self._send(self._rows)

    def log(self, row: Metrics, is_saved: bool) -> None:
        self._run.log(row, durably=is_saved)
        self._rows.append(row)
        self._send([row])
        if is_saved or row["skipped"] or "held_out_loss" in row:
            self.flush()

    def _send(self, rows: Sequence[Metrics]) -> None:
        if self._board:
            for name in ("loss", "held_out_loss", *_CHARTS, "epoch", "peak_memory_bytes"):
                for step, value in _points(rows, name):
                    self._board.add_scalar(name, value, step)

    def verdict(self) -> str:
        """What to say when the run has ended."""
        losses = [loss for _, loss in _points(self._rows, "held_out_loss")]
        lines = [f"The loss curves are in {self._run.curves}."]
        if self._rows and self._rows[-1]["skipped"]:
            lines.append(
                "The last step was skipped, so the model may have diverged. To go on from before "
                "that, run the command again with a lower --lr."
            )
        elif losses and losses[-1] > losses[0]:
            lines.append(
                f"The held-out loss rose from {losses[0]:.4f} to {losses[-1]:.4f}, so the model may be "
                "worse than it was. To try again, pass a lower --lr with --from-step 0."
            )
        return "\n".join(lines)

    def flush(self) -> None:
        rows, held_out = self._rows, _points(self._rows, "held_out_loss")
        facts = {
            "model": str(self._run.identity().get("model") or "built in"),
            "steps": f"{len(rows):,} of {self._steps:,}",
        }
        if skipped := sum(row["skipped"] for row in rows):
            facts["skipped"] = f"{skipped:,}, as their loss or gradient was not finite"
        if held_out:
            shown = {
                "first": held_out[0],
                "lowest": min(held_out, key=lambda point: point[1]),
                "latest": held_out[-1],
            }
            facts |= {
                f"{name} held-out loss": f"{loss:.4f} at step {step:,}"
                for name, (step, loss) in shown.items()
            }
        charts = [Chart("Loss", {"training": _points(rows, "loss"), "held out": held_out})]
        charts += [Chart(title, {title: _points(rows, name)}) for name, title in _CHARTS.items()]
        page = curves.page(self._run.folder.resolve().name, facts, charts, self._steps)
        write_atomically(self._run.curves, page)
        if self._board:
            self._board.flush()
