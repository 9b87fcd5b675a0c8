"""`save`: ranks write their shards side by side, and rank 0 commits them."""

import json
import shutil
import threading
import time
from collections.abc import Container, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardweave import _torch
from shardweave.checkpoint import files
from shardweave.checkpoint.parts import Part, Written
from shardweave.checkpoint.state import Optimizers, State, control_of
from shardweave.comm.control import Control
from shardweave.comm.watchdog import GRACE, watchdog
from shardweave.errors import CheckpointError
from shardweave.state.sharding import shardings_in

_OCCASION = "saving a checkpoint"
_OUTCOME = "outcome"  # The one message that many ranks read, so none of them may delete it.
_unfinished: list["Saving"] = []


def save(
    path: str | PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: object = None,
    *,
    asynchronous: bool = False,
) -> "Saving":
    """Write one checkpoint at `path`, replacing any that is there only once it is complete.

    With `asynchronous`, the values are copied and written in the background. A failure is then
    raised, on every rank, by the result's `wait()` or by the next `save` or `load`.
    """
    return save_without((), path, model, optimizer, extra, asynchronous=asynchronous)


def save_without(
    keys: Container[str],
    path: str | PathLike[str],
    model: nn.Module,
    optimizer: Optimizers,
    extra: object,
    *,
    asynchronous: bool = False,
) -> "Saving":
    """`save`, but for some `keys` of the model's state dict, such as an adapter's frozen base."""
    finish_saves()
    control, folder = control_of(model), Path(path)
    if len(set(control.share(_OCCASION, str(folder)))) > 1:
        raise CheckpointError("Ranks passed different paths to save(). Pass one and the same.")
    for sharding in shardings_in(model):
        if sharding.mesh.everyone.is_dry:
            raise CheckpointError(
                "Under torch's fake process group the weights mean nothing. Leave out save()."
            )
        sharding.mesh.require_sound(_OCCASION)
    # DCP works out its offsets in tensors on the default device.
    with control.together(_OCCASION), torch.device("cpu"), _torch.without_torch_function():
        part = Part(model, State(model, optimizer, keys), extra, copy=asynchronous)
    generation = None
    with control.together(_OCCASION):
        if control.index == 0:
            generation = files.new_generation(folder)
    saving = Saving(folder, control.share(_OCCASION, generation)[0], part, control)
    if not asynchronous:
        saving.wait()
    return saving


def finish_saves() -> None:
    """Wait for this process's asynchronous saves, and raise the first failure."""
    while _unfinished:
        _unfinished[0].wait()


class Saving:
    """A save in progress, on a thread of its own.

    Each rank writes its part and reports to rank 0, which commits and tells all the outcome. They
    talk through the rendezvous store, because training goes on using the communicators.
    """

    def __init__(self, folder: Path, generation: str, part: Part, control: Control) -> None:
        self._folder, self._generation, self._control = folder, generation, control
        self._failure: str | None = None
        # Not a daemon: a program that ends now still gets its checkpoint.
        self._thread = threading.Thread(target=self._run, args=(part,), name="shardweave save")
        _unfinished.append(self)
        self._thread.start()

    def wait(self) -> None:
        """Return once the checkpoint is complete, or raise why it is not."""
        with watchdog.doing(_OCCASION):
            self._thread.join()
        if self in _unfinished:
            _unfinished.remove(self)
        if self._failure:
            raise CheckpointError(self._failure)

    def _run(self, part: Part) -> None:
        try:
            report = self._write(part)
            failure = self._lead(part, report) if self._control.index == 0 else self._follow(report)
        except Exception as error:
            failure = str(error)
        if failure:
            self._failure = (
                f"Saving {self._folder} failed: {failure}. Any earlier checkpoint there is intact."
            )
            if not threading.main_thread().is_alive():  # Nobody is left to call wait().
                raise CheckpointError(self._failure)

    def _write(self, part: Part) -> Written | str:
        """This rank's report: what it wrote, or why it could not."""
        index = self._control.index
        try:
            return part.write(self._folder, f"{self._generation}/rank-{index}")
        except Exception as error:
            return f"rank {self._control.ranks[index]} could not write: {error}"

    def _follow(self, report: Written | str) -> str | None:
        """Report to rank 0. Returns why the save failed, if it did."""
        index = self._control.index
        self._post(f"part {index}", report)
        failure: str | None = self._collect(_OUTCOME, source=0)
        self._post(f"informed {index}", True)
        return failure

    def _lead(self, part: Part, report: Written | str) -> str | None:
        """As rank 0, commit once all have reported. Returns why the save failed, if it did."""
        others = range(1, len(self._control.ranks))
        reports = [report, *(self._collect(f"part {other}", other) for other in others)]
        failure = self._commit(part, reports)
        self._post(_OUTCOME, failure)
        for other in others:  # This rank may host the store, so it leaves last.
            self._collect(f"informed {other}", other, required=False)
        return failure

    def _commit(self, own: Part, reports: Sequence[Written | str]) -> str | None:
        parts = []
        for report in reports:
            if isinstance(report, str):
                shutil.rmtree(self._folder / self._generation, ignore_errors=True)
                return report
            parts.append(report)
        try:
            # Through JSON and back, so that the digest is of exactly what a reader will see.
            content = json.loads(json.dumps(own.manifest_content(parts)))
            files.commit(self._folder, self._generation, content)
        except (OSError, CheckpointError) as error:
            return str(error)
        return None

    def _ask(self, method: str, *arguments: object) -> Any:
        """Call a method of torch's store."""
        patience = GRACE if watchdog.fault else watchdog.timeout
        return watchdog.store.ask(method, *arguments, patience=patience)

    def _post(self, name: str, value: object) -> None:
        if len(self._control.ranks) > 1:
            self._ask("set", f"{self._generation} {name}", json.dumps(value))

    def _collect(self, name: str, source: int, required: bool = True) -> Any:
        """The JSON that `source` posts. If it dies or stalls first: an error, or else None."""
        key = f"{self._generation} {name}"
        rank = self._control.ranks[source]
        began = time.monotonic()
        while not self._ask("check", [key]):
            waited = time.monotonic() - began
            # Checked again, since the rank may have posted just before it left.
            is_gone = waited > 1 and self._control.is_gone(rank) and not self._ask("check", [key])
            if watchdog.fault or is_gone or waited > watchdog.timeout:
                if not required:
                    return None
                fate = "died" if is_gone else "stalled"
                raise CheckpointError(watchdog.fault or f"rank {rank} {fate}")
            time.sleep(min(0.002 + waited / 50, 0.5))
        value = json.loads(self._ask("get", key))
        if name != _OUTCOME:
            self._ask("delete_key", key)
        return value
