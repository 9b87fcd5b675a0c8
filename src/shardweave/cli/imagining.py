"""What a language model's step would cost in any layout, found on fake tensors with no devices."""

import copy
import functools
import math
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardweave import devices
from shardweave.capture.batches import Microbatch
from shardweave.capture.example import CaptureTarget
from shardweave.cli import architectures, language
from shardweave.eager import modules
from shardweave.errors import ShardweaveError, UsageError
from shardweave.ir import aten
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.passes.context import Context
from shardweave.plan.depth import Deepening, Repetition
from shardweave.plan.layout import AXES, Layout
from shardweave.plan.layouts import Job, Shape
from shardweave.plan.machine import Device
from shardweave.plan.workload import Costs, Workload
from shardweave.runtime.graphs import Graphs
from shardweave.runtime.options import Options
from shardweave.runtime.paths import Path
from shardweave.runtime.structure import structure_of
from shardweave.state.placement import Placements
from shardweave.state.sharding import Sharding
from shardweave.wrap import policies
from shardweave.wrap.precision import Precision

_MOST_LAYERS = 256


class _ImaginedMesh(ParallelMesh):
    """The first rank of a layout, with no communicators, which is all that capture asks of a mesh."""

    def __init__(self) -> None:
        self.layout, self.coordinate = Layout(), dict.fromkeys((*AXES, "storage", "expert"), 0)
        self.hardware, self.device = devices.HOST, devices.HOST.place
        self.storage_mesh, self.storage_axes = None, []

    @property
    def is_native(self) -> bool:
        return True


class _FusedDropout(TorchFunctionMode):
    """A GPU drops attention's scores inside its fused kernel, where a CPU would store them all."""

    was_asked_for = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is nn.functional.scaled_dot_product_attention and kwargs.get("dropout_p"):
            self.was_asked_for = True
            kwargs = kwargs | {"dropout_p": 0.0}
        return function(*args, **kwargs)


class _Captured(NamedTuple):
    sharding: Sharding
    path: Path
    costs: Costs
    experts: int  # A number that divides those of every layer of fused experts, or else 1.


class ImaginedModel:
    """It traces only the layers that differ, once for each micro-batch size and way of splitting."""

    def __init__(
        self, config: Any, job: Job, device: Device, *, bf16: bool, lora_rank: int = 0
    ) -> None:
        text = config.get_text_config()
        if text.num_hidden_layers > _MOST_LAYERS:
            raise UsageError(
                f"The model has {text.num_hidden_layers} layers, and the planner takes up to "
                f"{_MOST_LAYERS}."
            )
        text.use_cache = True  # Or it builds a mask, which a real run would drop.
        self._job, self._device, self._dropout = job, device, _FusedDropout()
        self._precision = Precision(torch.bfloat16) if bf16 else None
        base = language.on_meta(config)
        self.whole = language.with_adapters(base, None, lora_rank) if lora_rank else base
        self._layers = _layers_of(self.whole.train(), text.num_hidden_layers)
        kinds = zip(architectures.layer_kinds(text), map(self._signature, self._layers))
        self.repetition = Repetition.of(list(kinds))
        self._captured = functools.cache(self._capture)
        self._workload = functools.cache(self._sharded)
        if self.repetition.left_out and not self._can_be_shortened():
            self.repetition = Repetition()
            self._captured.cache_clear()
        is_mixed = getattr(text, "is_heterogeneous", False)
        heads = 1 if is_mixed else getattr(text, "num_attention_heads", 1)
        self.shape = Shape(text.num_hidden_layers, heads, self._captured(1, 1, 1, 1).experts)

    @property
    def has_attention_dropout(self) -> bool:
        return self._dropout.was_asked_for

    def _can_be_shortened(self) -> bool:
        """It must run without its last layers, and each of the others must be one segment."""
        try:
            segments = self._captured(1, 1, 1, 1).path.segments
        except (ShardweaveError, LookupError):
            return False
        kept = self._layers[: -self.repetition.left_out]
        return any(list(segments[at : at + len(kept)]) == kept for at in range(len(segments)))

    def _signature(self, name: str) -> str:
        parameters = self.whole.get_submodule(name).named_parameters()
        return str([(own, each.shape) for own, each in parameters])

    def workload(self, layout: Layout, rows: int) -> tuple[Workload, Deepening]:
        """Of the layers that are traced, with the way to that of all."""
        sizes = {"context": layout.context, "tensor": layout.tensor, "expert": layout.expert}
        short = self._workload(Layout(shard=layout.shard, **sizes), rows)
        return short, Deepening(short.structure.segments, self._layers, self.repetition)

    def _sharded(self, layout: Layout, rows: int) -> Workload:
        sharding, path, costs, _ = self._captured(
            layout.tensor, layout.context, layout.expert, rows
        )
        sharding.mesh.layout = layout
        for each in sharding.parameters:
            if each.cut:
                each.placements = Placements.cut(each.shape, each.cut, 0, layout.storage, False)
            else:
                each.placements = Placements.sharded(each.shape, layout.storage)
        return Workload(structure_of(path, sharding), costs)

    def _shortened(self) -> nn.Module:
        left_out = self._layers[len(self._layers) - self.repetition.left_out :]
        # Their copies would be thrown away.
        model = copy.deepcopy(self.whole, {id(self.whole.get_submodule(n)): None for n in left_out})
        if left_out:
            layers = model.get_submodule(left_out[0].rpartition(".")[0])
            assert isinstance(layers, nn.ModuleList)
            del layers[-len(left_out) :]
        return model

    def _capture(self, tensor: int, context: int, expert: int, rows: int) -> _Captured:
        job, mesh = self._job, _ImaginedMesh()
        sharding = Sharding(self._shortened(), mesh, "auto", self._precision, None)
        modules.install(sharding)
        mesh.layout = Layout(shard=expert, tensor=tensor, context=context, expert=expert)
        boundaries = Options.check(sharding, compile=False).boundaries(sharding)
        target = CaptureTarget(sharding, language.loss, boundaries)
        example = Microbatch(torch.zeros(rows, job.seq_len, dtype=torch.long), 1.0)
        known = Context(mesh, rows * job.seq_len, job.budget, is_forecast=True)
        with self._dropout:
            (call,) = Graphs(sharding, known, is_imagined=True).resolve(target, [example], True)
        sharding.cut_parameters(known.cuts.by_name or {})
        for parameter in sharding.parameters:
            parameter.has_experts = parameter.name in (known.cuts.experts or ())
        costs = call.prepared.estimates(job.levels, self._device, fused=True)
        grouped = (n for n in call.prepared.graph.nodes if n.op is aten._grouped_mm.default)
        experts = math.gcd(*(p.shape[0] for node in grouped for p in node.parameters())) or 1
        return _Captured(sharding, call.prepared.path, costs, experts)


def _layers_of(model: nn.Module, count: int) -> list[str]:
    """The names of the decoder's layers, or none if they are not one list."""
    blocks = set(policies.repeated_blocks(model))
    for name, module in model.named_modules():
        layers = [f"{name}.{index}" for index in range(count)]
        if isinstance(module, nn.ModuleList) and len(module) == count and blocks >= {*layers}:
            return layers
    return []
