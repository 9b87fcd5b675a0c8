"""The two ways in: hand over the step, or keep your own loop."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from os import PathLike
from typing import Any, TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardweave.capture import batches
from shardweave.capture.example import CaptureTarget
from shardweave.eager import modules
from shardweave.eager.dropin import shard_in_place
from shardweave.errors import UsageError
from shardweave.integrations import xla
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.passes.context import Context
from shardweave.plan.layout import SPLIT_AXES
from shardweave.runtime.options import Options, SavedPlan
from shardweave.runtime.step import Step
from shardweave.state.materialize import materialize
from shardweave.state.sharding import Sharding
from shardweave.wrap.precision import Precision

Model = TypeVar("Model", bound=nn.Module)


def shard(
    model: Model,
    mesh: Any,
    *,
    wrap: Any = "auto",
    precision: Precision | None = None,
    reshard_after_forward: bool = True,
    weights: str | PathLike[str] | None = None,
    shard_output: Callable[[Any, Any], None] | None = None,
    extra_data_axis: str | None = None,
) -> Model:
    """Shard `model` in place for your own `loss.backward()` loop, and return it.

    Gradients are averaged over data ranks. `weights` is a file, a folder or a hub name to read
    straight into the shards. The last two arguments are for a torch_xla mesh.
    """
    if xla.is_mesh(mesh):
        if precision or weights or not reshard_after_forward:
            raise UsageError(
                "On an XLA mesh, leave out precision, weights and reshard_after_forward."
            )
        xla.annotate(model, mesh, wrap, shard_output, extra_data_axis)
    elif shard_output or extra_data_axis:
        raise UsageError("shard_output and extra_data_axis need a torch_xla mesh. Leave them out.")
    else:
        shard_in_place(model, mesh, wrap, precision, reshard_after_forward, weights)
    return model


def parallelize(
    model: Model,
    loss_fn: Callable[[Model, Any], Any],
    example_batch: Any,
    mesh: DeviceMesh,
    *,
    microbatches: int = 1,
    schedule: Any = "auto",
    wrap: Any = "auto",
    precision: Precision | None = None,
    reshard_after_forward: bool | str = "auto",
    recompute: Any = "auto",
    memory_budget: int | str | None = None,
    compile: bool | str = "auto",
    split_points: Sequence[str] = (),
    weights: str | PathLike[str] | None = None,
    plan: SavedPlan | None = None,
) -> Step:
    """Shard `model` in place, and plan its training step.

    `loss_fn(model, batch)` returns a scalar, `(total, weight)` for a loss of Σtotal / Σweight, or
    a `Result`. Memory is planned for `example_batch`, so pass the largest. If this raises, the
    model is as it was.
    """
    parallel_mesh = ParallelMesh.of(mesh)
    occasion = "parallelizing a model"
    with parallel_mesh.control.together(occasion):
        if reshard_after_forward not in (True, False, "auto"):
            raise UsageError(
                f"reshard_after_forward={reshard_after_forward!r}: use True, False or 'auto'."
            )
        if not callable(loss_fn):
            raise UsageError("loss_fn must be a function of the model and a batch.")
        reshard = None if reshard_after_forward == "auto" else bool(reshard_after_forward)
        sharding = Sharding(model, parallel_mesh, wrap, precision, reshard)
        options = Options.check(
            sharding,
            microbatches=microbatches,
            schedule=schedule,
            recompute=recompute,
            memory_budget=memory_budget,
            compile=compile,
            split_points=split_points,
            plan=plan,
        )
        example = batches.split(example_batch, microbatches)
    parallel_mesh.control.agree(occasion, {**sharding.facts(), "options": asdict(options)})
    parts = example_batch if isinstance(example_batch, batches.Parts) else [example_batch]
    tokens = max(parallel_mesh.control.share(occasion, sum(map(_most_indices, parts))))
    modules.install(sharding)
    try:
        needs_graph = parallel_mesh.layout.size("pipeline", *SPLIT_AXES) > 1 or bool(options.budget)
        target = CaptureTarget(sharding, loss_fn, options.boundaries(sharding), needs_graph)
        step = Step(target, Context(parallel_mesh, tokens, options.budget), options, example)
        materialize(sharding, weights)
    except BaseException:
        modules.uninstall(sharding)
        raise
    return step


def _most_indices(batch: object) -> int:
    tensors = batches.tensors_in(batch)
    return max((each.numel() for each in tensors if not each.is_floating_point()), default=0)
