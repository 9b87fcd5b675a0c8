"""A rank's part in saving a run's checkpoints, and in resuming from them."""

from collections.abc import Mapping

from torch import nn
from torch.optim import Optimizer

from shardweave.checkpoint.loading import load
from shardweave.checkpoint.saving import finish_saves, save
from shardweave.cli.display import Display
from shardweave.cli.runs import Run
from shardweave.errors import CheckpointError, UsageError
from shardweave.mesh.parallel_mesh import ParallelMesh


class Saves:
    """All ranks make the same calls. Only rank 0 moves or deletes anything."""

    def __init__(
        self, run: Run, mesh: ParallelMesh, model: nn.Module, optimizer: Optimizer, keep: int
    ) -> None:
        self.run, self.mesh, self.keep = run, mesh, keep
        self.model, self.optimizer = model, optimizer
        self.is_rank0 = mesh.control.index == 0
        self.display = Display(self.is_rank0)
        with mesh.control.together("reading the run's description"):
            self.signature = run.signature()

    def resume(self, steps: int) -> int:
        """Load the newest checkpoint that loads, and return its step. An error changes no file."""
        resumption = self.run.resumption()
        resumption = self.mesh.control.share("looking for checkpoints", resumption)[0]
        done = 0
        unloadable: dict[int, CheckpointError] = {}
        for candidate in resumption["candidates"]:
            try:
                done = self._load(candidate["path"])
                break
            except CheckpointError as error:
                unloadable[candidate["step"]] = error
        if not done and not resumption["may_start_afresh"]:
            raise self._refusal_to_start_afresh(unloadable)
        if done > steps:
            raise UsageError(
                f"{self.run.folder} is already at step {done}. Raise --steps or --epochs to go on."
            )
        with self.mesh.control.together("resuming"):
            if self.is_rank0:
                for step, reason in unloadable.items():
                    self.display.say(f"Skipping the checkpoint of step {step}. {reason}")
                    self.display.say(f"It is kept as {self.run.set_aside(step)}.")
                self.run.rewind_metrics(done)
        if done:
            self.display.say(f"Resuming after step {done}.")
        return done

    def _refusal_to_start_afresh(self, unloadable: Mapping[int, CheckpointError]) -> Exception:
        if unloadable:
            return CheckpointError(
                f"No checkpoint of {self.run.folder} loads, and all are left as they are. "
                f"{unloadable[max(unloadable)]} To start afresh, choose another --output."
            )
        return UsageError(
            f"{self.run.folder} has no checkpoint, and starting afresh would overwrite "
            f"{self.run.model}. To train that further, pass it as --model, with another --output."
        )

    def _load(self, path: str) -> int:
        """Returns the checkpoint's step."""
        extra = load(path, self.model, self.optimizer)
        has_step = isinstance(extra, dict) and "step" in extra
        # The first release's checkpoints do not name their run.
        if not has_step or extra.get("run", self.signature) != self.signature:
            raise CheckpointError(f"{path} was saved by another run.")
        return int(extra["step"])

    def save(self, done: int, wait: bool) -> None:
        finish_saves()
        self._prune(done)
        if self.is_rank0:
            self.run.note_save(done)
        path, extra = self.run.checkpoint(done), {"step": done, "run": self.signature}
        save(path, self.model, self.optimizer, extra, asynchronous=not wait)
        if wait:
            self._prune(done)

    def _prune(self, done: int) -> None:
        """Only while no save is in progress."""
        if self.is_rank0:
            self.run.note_saves_finished()
            self.run.prune(done, self.keep)
