"""The passes of each stage, and the backend's entry point."""

import functools
import itertools
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import fx

from shardweave import _torch
from shardweave.compile_backend import joint, operators, reading
from shardweave.compile_backend.bucketing import entry_of
from shardweave.compile_backend.freezing import Frozen
from shardweave.compile_backend.options import Options, Pass
from shardweave.compile_backend.rewriting import bucket_and_reorder
from shardweave.errors import ShardweaveWarning, UsageError, suggest

_dumps = itertools.count()


class _NamedPass(NamedTuple):
    name: str
    run: Pass


class Traffic(NamedTuple):
    collectives: int
    nbytes: int


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[object], options: Mapping[str, object] | None = None
) -> object:
    """The backend that Dynamo calls with each graph: Inductor, with our passes at every stage."""
    checked = Options.check(options or {})
    _check_bucket_names(module, checked)
    passes = functools.partial(run_passes, options=checked)

    def frozen(graph: fx.GraphModule, constants: set[int], compile_rest: _torch.Compiler) -> Frozen:
        return Frozen(graph, constants, compile_rest, passes)

    freezing = checked.freeze and not torch.is_grad_enabled()
    return _torch.inductor_backend(
        module, inputs, passes, checked.key(), frozen if freezing else None
    )


def run_passes(stage: str, graph: fx.Graph, options: Options) -> None:
    """Edit `graph` in place. With the option `debug`, write it out before and after each pass."""
    for name, run in _passes_of(stage, options):
        stem = f"{next(_dumps):03}-{stage}-{''.join(filter(str.isidentifier, name))}"
        _dump(graph, options.debug, f"{stem}-before")
        run(graph)
        _dump(graph, options.debug, f"{stem}-after")


def _passes_of(stage: str, options: Options) -> list[_NamedPass]:
    """The user's passes come first, while collectives are still the ones that torch defines."""
    users = options.passes.get(stage, ())
    passes = [_NamedPass(getattr(run, "__name__", "pass"), run) for run in users]
    if stage in ("joint", "inference"):
        passes.append(_NamedPass("merge_repeated_gathers", joint.merge_repeated_gathers))
    if stage != "joint":
        bucket = functools.partial(bucket_and_reorder, options=options)
        passes.append(_NamedPass("bucket_and_reorder", bucket))
    elif options.reshard_after_forward:
        passes.append(_NamedPass("reshard_after_forward", joint.reshard_after_forward))
    return passes


def traffic(graph: fx.Graph) -> dict[str, Traffic]:
    """For each kind of collective, how many there are and how many bytes they move."""
    sizes = defaultdict(list)
    for each in reading.collectives(graph):
        sizes[each.kind].append(each.nbytes)
    for node in graph.nodes:
        if node.target is operators.start:
            _inputs, _dtypes, kind, *_ = node.args
            sizes[kind].append(node.meta["nbytes"])
    return {kind: Traffic(len(sizes[kind]), sum(sizes[kind])) for kind in sorted(sizes)}


def _dump(graph: fx.Graph, folder: str | None, name: str) -> None:
    if not folder:
        return
    rank = dist.get_rank() if dist.is_initialized() else 0
    path = Path(folder, f"rank-{rank}", f"{name}.txt")
    path.parent.mkdir(parents=True, exist_ok=True)
    header = "".join(
        f"# {kind}: {total.collectives}, {total.nbytes} bytes\n"
        for kind, total in traffic(graph).items()
    )
    path.write_text(header + graph.python_code("self").src, encoding="utf-8")


def _check_bucket_names(module: fx.GraphModule, options: Options) -> None:
    if not options.buckets:
        return
    paths = {path for node in module.graph.nodes for path in reading.module_paths(node)}
    names = [name for entry in options.buckets for name in entry]
    unknown = [name for name in names if all(entry_of(path, [[name]]) is None for path in paths)]
    if unknown and _torch.is_whole_function(module):
        name = unknown[0]
        message = f"The bucket {name!r} matches no module of this graph. {suggest(name, paths)}"
        if len(unknown) < len(names):
            raise UsageError(message)
        # After a graph break, a submodule is compiled alone, and its own name is in no path.
        warnings.warn(f"{message} Bucketing it automatically.", ShardweaveWarning, stacklevel=1)
