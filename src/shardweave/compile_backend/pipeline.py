"""The passes of each stage, and the backend's entry point."""

import functools
import itertools
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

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


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Any:
    checked = Options.check(options or {})
    _check_bucket_names(module, checked)
    passes = functools.partial(run_passes, options=checked)

    def frozen(graph: fx.GraphModule, constants: set[int], compile_rest: Any) -> Frozen:
        return Frozen(graph, constants, compile_rest, passes)

    freezing = checked.freeze and not torch.is_grad_enabled()
    return _torch.inductor_backend(
        module, inputs, passes, checked.key(), frozen if freezing else None
    )


def run_passes(stage: str, graph: fx.Graph, options: Options) -> None:
    """The user's passes come first, while collectives are still the ones that torch defines."""
    passes: list[tuple[str, Pass]] = [
        (getattr(p, "__name__", "pass"), p) for p in options.passes.get(stage, ())
    ]
    if stage in ("joint", "inference"):
        passes.append(("merge_repeated_gathers", joint.merge_repeated_gathers))
    if stage != "joint":
        passes.append(
            ("bucket_and_reorder", functools.partial(bucket_and_reorder, options=options))
        )
    elif options.reshard_after_forward:
        passes.append(("reshard_after_forward", joint.reshard_after_forward))
    for name, run in passes:
        stem = f"{next(_dumps):03}-{stage}-{''.join(filter(str.isidentifier, name))}"
        _dump(graph, options.debug, f"{stem}-before")
        run(graph)
        _dump(graph, options.debug, f"{stem}-after")


def census(graph: fx.Graph) -> dict[str, tuple[int, int]]:
    """For each kind of collective, how many there are and how many bytes they move."""
    found = [(each.kind, each.nbytes) for each in reading.collectives(graph)]
    found += [
        (node.args[2], node.meta["nbytes"])
        for node in graph.nodes
        if node.target is operators.start
    ]
    counts = Counter(kind for kind, _ in found)
    return {
        kind: (count, sum(n for k, n in found if k == kind))
        for kind, count in sorted(counts.items())
    }


def _dump(graph: fx.Graph, folder: str | None, name: str) -> None:
    if folder:
        path = Path(
            folder, f"rank-{dist.get_rank() if dist.is_initialized() else 0}", f"{name}.txt"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        header = "".join(
            f"# {kind}: {count}, {nbytes} bytes\n"
            for kind, (count, nbytes) in census(graph).items()
        )
        path.write_text(header + graph.python_code("self").src, encoding="utf-8")


def _check_bucket_names(module: fx.GraphModule, options: Options) -> None:
    paths = (
        {path for node in module.graph.nodes for path in reading.module_paths(node)}
        if options.buckets
        else set()
    )
    names = [name for entry in options.buckets for name in entry]
    unknown = [name for name in names if all(entry_of(path, [[name]]) is None for path in paths)]
    if unknown and _torch.is_whole_function(module):
        message = f"The bucket {unknown[0]!r} matches no module of this graph. {suggest(unknown[0], paths)}"
        if len(unknown) < len(names):
            raise UsageError(message)
        # After a graph break, a submodule is compiled alone and knows nothing of its place.
        warnings.warn(f"{message} Bucketing it automatically.", ShardweaveWarning, stacklevel=1)
