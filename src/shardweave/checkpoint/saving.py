"""`save`: ranks write their shards side by side, and rank 0 commits them."""

import json
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.tensor import DTensor

from shardweave import _torch
from shardweave.checkpoint import files, values
from shardweave.checkpoint.state import State, control_of, random_state
from shardweave.comm.control import Control
from shardweave.comm.watchdog import GRACE, watchdog
from shardweave.errors import CheckpointError
from shardweave.state.sharding import shardings_in

_OCCASION = "saving a checkpoint"
_unfinished: list["Saving"] = []


def save(
    path: str | PathLike[str],
    model: nn.Module,
    optimizer: Any = None,
    extra: Any = None,
    *,
    asynchronous: bool = False,
) -> "Saving":
    """Write one checkpoint at `path`, replacing any that is there only once it is complete.

    With `asynchronous`, the values are copied and written in the background. A failure is then
    raised, on every rank, by the result's `wait()` or by the next `save` or `load`.
    """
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
    generation = None
    # DCP works out its offsets in tensors on the default device.
    with control.together(_OCCASION), torch.device("cpu"), _torch.plainly():
        part = _Part(State(model, optimizer), extra, copy=asynchronous)
        config = getattr(getattr(model, "config", None), "to_json_string", None)
        part.shared["config"] = config and {
            **json.loads(config()),
            "architectures": [type(model).__name__],
        }
    with control.together(_OCCASION):
        if not control.index:
            generation = files.new_generation(folder)
    saving = Saving(folder, control.share(_OCCASION, generation)[0], part, control)
    if not asynchronous:
        saving.wait()
    return saving


def finish_saves() -> None:
    while _unfinished:
        _unfinished[0].wait()


class _Part:
    """What one rank writes."""

    def __init__(self, state: State, extra: Any, copy: bool) -> None:
        tensors = {f"model/{k}": t for k, t in state.tensors.items() if state.writes(t, t)}
        scalars, groups = {}, []
        for optimizer in state.optimizers:
            for group in optimizer.param_groups:
                names = [state.name(parameter, optimizer) for parameter in group["params"]]
                options = {k: v for k, v in group.items() if k not in ("params", "param_names")}
                kind = type(optimizer).__name__
                groups.append(
                    {"class": kind, "options": values.encode(options, kind), "parameters": names}
                )
                for name, parameter in zip(names, group["params"]):
                    for key, value in optimizer.state.get(parameter, {}).items():
                        if isinstance(value, DTensor) and value.placements != getattr(
                            parameter, "placements", ()
                        ):
                            value = value.full_tensor()
                        if not state.writes(parameter, value):
                            continue
                        if isinstance(value, Tensor):
                            tensors[f"optimizer/{name}/{key}"] = value
                        else:
                            scalars[f"optimizer/{name}/{key}"] = values.encode(
                                value, f"the {key} of {name}"
                            )
        if meta := [
            key
            for key, tensor in tensors.items()
            if type(tensor) is nn.Parameter and tensor.is_meta
        ]:
            raise CheckpointError(f"{meta[0]} is on the meta device, so there is nothing to save.")
        self.own = {"scalars": scalars, "groups": groups}
        self.shared = {
            "aliases": state.aliases,
            "objects": values.encode(state.objects, "the model's state"),
        }
        self.record = {
            "dict": [
                ["extra", values.encode(extra, "extra")],
                ["random", values.encode(random_state(), "")],
            ]
        }
        planner = DefaultSavePlanner(flatten_state_dict=False)
        planner.set_up_planner(dict(tensors))
        self.chunks = []
        for item in planner.create_local_plan().items:
            data = planner.resolve_data(item)
            assert isinstance(data, Tensor) and item.tensor_data is not None
            data = _torch.plain_alias(data)
            self.chunks.append(
                (
                    item.index.fqn,
                    item.tensor_data,
                    data.detach().to("cpu", copy=True) if copy else data,
                )
            )

    def write(self, folder: Path, stem: str) -> dict[str, Any]:
        tensors: dict[str, Any] = {}

        def blocks() -> Iterator[memoryview]:
            start = 0
            for key, where, data in self.chunks:
                entry = {
                    "dtype": values.dtype_name(data.dtype),
                    "shape": list(where.size),
                    "chunks": [],
                }
                chunks = tensors.setdefault(key, entry)["chunks"]
                if data.numel():
                    box = {"offsets": list(where.chunk.offsets), "sizes": list(where.chunk.sizes)}
                    chunks.append({"file": f"{stem}.bin", "start": start, **box})
                    start += data.nbytes
                    yield values.raw(data)

        written = {
            f"{stem}.bin": files.write(folder / f"{stem}.bin", blocks()),
            f"{stem}.json": files.write(
                folder / f"{stem}.json", [json.dumps(self.record).encode()]
            ),
        }
        self.chunks = []
        return {**self.own, "tensors": tensors, "files": written, "record": f"{stem}.json"}


def _merged(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    groups: dict[str, Any] = {}
    for part in parts:
        for key, entry in part["tensors"].items():
            tensors.setdefault(key, {**entry, "chunks": []})["chunks"] += entry["chunks"]
        for group in part["groups"]:
            names = groups.setdefault(
                json.dumps([group["class"], group["options"]]), {**group, "parameters": []}
            )
            names["parameters"] = list(dict.fromkeys(names["parameters"] + group["parameters"]))
    return {
        "tensors": tensors,
        "groups": list(groups.values()),
        "scalars": {key: value for part in parts for key, value in part["scalars"].items()},
        "files": {name: entry for part in parts for name, entry in part["files"].items()},
        "records": [part["record"] for part in parts],
    }


class Saving:
    """A save in progress. Ranks meet through the store, which leaves the communicators to training."""

    def __init__(self, folder: Path, generation: str, part: _Part, control: Control) -> None:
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

    def _ask(self, method: str, *arguments: Any) -> Any:
        patience = GRACE if watchdog.fault else watchdog.timeout
        return watchdog.store.ask(method, *arguments, patience=patience)

    def _run(self, part: _Part) -> None:
        index, everyone = self._control.index, range(len(self._control.ranks))
        try:
            try:
                written = part.write(self._folder, f"{self._generation}/rank-{index}")
            except Exception as error:
                written = {"failure": f"rank {self._control.ranks[index]} could not write: {error}"}
            if index:
                self._post(f"part {index}", written)
                failure = self._collect("outcome", 0)
                self._post(f"informed {index}", True)
            else:
                failure = self._commit(
                    [written, *(self._collect(f"part {i}", i) for i in everyone[1:])], part
                )
                self._post("outcome", failure)
                for other in everyone[1:]:  # This rank may host the store, so it leaves last.
                    self._collect(f"informed {other}", other, required=False)
        except Exception as error:
            failure = str(error)
        if failure:
            self._failure = (
                f"Saving {self._folder} failed: {failure}. Any earlier checkpoint there is intact."
            )
            if not threading.main_thread().is_alive():  # Nobody is left to raise it to.
                raise CheckpointError(self._failure)

    def _commit(self, parts: Sequence[dict[str, Any]], own: _Part) -> str | None:
        if failure := next((part["failure"] for part in parts if "failure" in part), None):
            shutil.rmtree(self._folder / self._generation, ignore_errors=True)
            return str(failure)
        try:
            files.commit(
                self._folder,
                self._generation,
                json.loads(json.dumps({**_merged(parts), **own.shared})),
            )
        except (OSError, CheckpointError) as error:
            return str(error)
        return None

    def _post(self, name: str, value: Any) -> None:
        if len(self._control.ranks) > 1:
            self._ask("set", f"{self._generation} {name}", json.dumps(value))

    def _collect(self, name: str, source: int, required: bool = True) -> Any:
        key, rank, began = (
            f"{self._generation} {name}",
            self._control.ranks[source],
            time.monotonic(),
        )
        while not self._ask("check", [key]):
            waited = time.monotonic() - began
            is_gone = waited > 1 and self._control.is_gone(rank) and not self._ask("check", [key])
            if watchdog.fault or is_gone or waited > watchdog.timeout:
                if required:
                    raise CheckpointError(
                        watchdog.fault or f"rank {rank} {'died' if is_gone else 'stalled'}"
                    )
                return None
            time.sleep(min(0.002 + waited / 50, 0.5))
        value = json.loads(self._ask("get", key))
        if name != "outcome":
            self._ask("delete_key", key)
        return value
