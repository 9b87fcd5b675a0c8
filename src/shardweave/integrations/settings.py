"""The arguments of `init` and of `shard` or `parallelize`, which a framework takes as one dict."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shardweave.api import parallelize, shard
from shardweave.errors import UsageError, suggest
from shardweave.mesh import init

_XLA_ONLY = ("shard_output", "extra_data_axis")


class Settings(NamedTuple):
    mesh: dict[str, Any]  # For `init`.
    model: dict[str, Any]  # For `shard` or `parallelize`.


def for_parallelize(given: object) -> Settings:
    return _divided(given, _keywords(parallelize))


def for_shard(given: object, framework: str) -> Settings:
    """A framework whose loop calls `backward` itself leaves no step to plan."""
    options = [name for name in _keywords(shard) if name not in _XLA_ONLY]
    settings = _divided(given, {*options, *_keywords(parallelize)})
    planned = [name for name in settings.model if name not in options]
    if settings.mesh.get("pipeline", 1) != 1:
        planned.insert(0, "pipeline")
    if planned:
        raise UsageError(
            f"{planned[0]} needs a planned step, but under {framework} the backward pass is the "
            "loop's own. Leave it out, or use shardweave.parallelize() or "
            "shardweave.integrations.transformers.Trainer."
        )
    return settings


def _keywords(function: Callable[..., object]) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}


def _divided(given: object, model_options: set[str]) -> Settings:
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise UsageError(f"shardweave={given!r}: pass a dict, such as {{'replicate': 2}}.")
    mesh_options = _keywords(init)
    for name in given:
        if name not in (known := mesh_options | model_options):
            raise UsageError(f"shardweave has no setting {name!r}. {suggest(str(name), known)}")
    return Settings(
        {name: value for name, value in given.items() if name in mesh_options},
        {name: value for name, value in given.items() if name in model_options},
    )
