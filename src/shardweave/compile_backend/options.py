"""The backend's options, checked, and the cache key that they make."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import fx

from shardweave.cache import digest
from shardweave.errors import UsageError, suggest
from shardweave.plan.machine import parse_bytes

STAGES = ("joint", "forward", "backward", "inference")
Pass = Callable[[fx.Graph], object]


@dataclass(frozen=True)
class Options:
    """What `torch.compile(options=...)` asked for, with one form for each value. See `check`."""

    buckets: Sequence[Sequence[str]] = ()  # The module names of each manual bucket.
    bucket_bytes: int | None = None
    max_inflight_bytes: int | None = None
    reshard_after_forward: bool = True
    freeze: bool = False
    passes: Mapping[str, Sequence[Pass]] = field(default_factory=dict)
    debug: str | None = None

    @classmethod
    def check(cls, given: Mapping[str, Any]) -> "Options":
        """Raise a `UsageError` for an option that is unknown or cannot be used."""
        known = [each.name for each in fields(cls)]
        if unknown := [name for name in given if name not in known]:
            name = unknown[0]
            raise UsageError(
                f"The shardweave backend has no option {name!r}. {suggest(name, known)}"
            )
        values = dict(given)
        values["buckets"] = _checked_buckets(values.get("buckets", "auto"))
        for name in ("bucket_bytes", "max_inflight_bytes"):
            values[name] = None if values.get(name) is None else parse_bytes(values[name])
        for name in ("reshard_after_forward", "freeze"):
            if not isinstance(values.get(name, True), bool):
                raise UsageError(f"{name}={values[name]!r}: use True or False.")
        if isinstance(values.get("debug"), bool):
            values["debug"] = "shardweave-debug" if values["debug"] else None
        values["passes"] = _checked_passes(values.get("passes", {}))
        return cls(**values)

    def key(self) -> str | None:
        """What the compiled code depends on beyond Inductor's own key. None turns caching off."""
        own = {stage: list(map(_identity, passes)) for stage, passes in self.passes.items()}
        if self.debug or any(None in identities for identities in own.values()):
            return None
        world = (dist.get_world_size(), dist.get_backend()) if dist.is_initialized() else None
        return digest([{**vars(self), "passes": own}, world, torch.__version__, _source_digest()])


def _checked_buckets(buckets: str | Sequence[str | Sequence[str]]) -> list[list[str]]:
    if buckets == "auto":
        return []
    if isinstance(buckets, str):
        raise UsageError(f"buckets={buckets!r}: use 'auto' or a list of module names.")
    return [[entry] if isinstance(entry, str) else list(entry) for entry in buckets]


def _checked_passes(passes: Mapping[str, Pass | Sequence[Pass]]) -> dict[str, list[Pass]]:
    checked = {}
    for stage, given in passes.items():
        if stage not in STAGES:
            raise UsageError(f"There is no stage {stage!r}. {suggest(stage, STAGES)}")
        checked[stage] = [given] if callable(given) else list(given)
    return checked


def _identity(function: Pass) -> str | None:
    """A pass is known by its `cache_key`, or by its source if it can depend on nothing else."""
    if key := getattr(function, "cache_key", None):
        return str(key)
    try:
        outside = inspect.getclosurevars(function)
        if not outside.nonlocals and all(map(inspect.ismodule, outside.globals.values())):
            return inspect.getsource(function) + repr(function.__defaults__)
    except (TypeError, OSError):
        pass
    return None


@functools.cache
def _source_digest() -> str:
    """Of the code that decides what the built-in passes make of a graph."""
    folder = Path(__file__).parent
    package = folder.parent
    files = [
        *sorted(folder.glob("*.py")),
        package / "plan/buckets.py",
        package / "_torch.py",
    ]
    return digest([file.read_text(encoding="utf-8") for file in files])
