"""What the planner is told about a graph: its structure, and roofline costs for each region."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from shardweave import _torch, ir
from shardweave.ir import Graph, Node, Ref, Value
from shardweave.passes.regions import Region
from shardweave.plan import buckets
from shardweave.plan.machine import Device
from shardweave.plan.workload import Cost, Input, Pack, Structure, Task
from shardweave.state.parameter import Parameter
from shardweave.state.sharding import Sharding, Unit


def structure_of(graph: Graph, regions: Mapping[Task, Region], sharding: Sharding) -> Structure:
    """`regions` are those without recomputation."""
    readers: dict[Parameter, set[Task]] = defaultdict(set)
    writers: dict[Parameter, set[Task]] = defaultdict(set)
    segments: dict[Parameter, set[int]] = defaultdict(set)
    lookups = []
    for task, region in regions.items():
        for parameter in region.parameters():
            readers[parameter].add(task)
            segments[parameter].add(task.segment)
        # Whatever is recomputed, the same gathers will do. A lookup is never run again.
        if any(regions[Task(kind, task.segment)].inputs for kind in "BW"):
            for node in region.nodes:
                for ref in node.refs() if node.op is not ir.aten.embedding.default else ():
                    if isinstance(ref.value.source, Parameter):
                        readers[ref.value.source].add(Task("B", task.segment))
        for sink in region.sinks:
            if sink.kind in (ir.GRADIENT, ir.PRODUCT, ir.SCATTER):
                writers[sink.parameter].add(task)
                segments[sink.parameter].add(task.segment)
            elif sink.kind in (ir.LOOKUP, ir.ROWS):
                lookups.append((task, sink.parameter.name))
                segments[sink.parameter].add(task.segment)
    trained, packs = graph.trained(), []
    for unit in sharding.units:
        groups = defaultdict(list)
        for parameter in unit.parameters:
            groups[frozenset(segments[parameter]), parameter.owners].append(parameter)
        packs += [
            (min(key[0], default=0), _pack(unit, group, readers, writers, trained))
            for key, group in groups.items()
        ]
    packs.sort(key=lambda pair: pair[0])
    links = {(producer, task) for task, region in regions.items() for _, producer in region.edges()}
    return Structure(
        tuple(graph.segments),
        tuple(pack for _, pack in packs),
        tuple(sorted(links)),
        tuple(lookups),
        graph.training,
    )


def _pack(
    unit: Unit,
    group: Sequence[Parameter],
    readers: Mapping[Parameter, set[Task]],
    writers: Mapping[Parameter, set[Task]],
    trained: set[Parameter],
) -> Pack:
    def whole(parameter: Parameter) -> int:
        split = parameter.split
        return math.prod(split.padded) * split.ranks if split else math.prod(parameter.shape)

    def stored(parameter: Parameter) -> int:
        return (
            whole(parameter)
            // (parameter.split.ranks if parameter.split else 1)
            * parameter.dtype.itemsize
        )

    def packed(parameter: Parameter, dtype: torch.dtype, is_gradient: bool = False) -> int:
        if (split := parameter.split) is None:
            return 0
        is_small = math.prod(split.padded) * dtype.itemsize < buckets.UNPACKED_BYTES
        needs_padding = is_gradient and split.shape[split.dim] % split.ranks > 0
        return whole(parameter) * dtype.itemsize if is_small or split.dim or needs_padding else 0

    read = [parameter for parameter in group if readers[parameter]]
    cast = [p for p in read if not p.split and p.compute_dtype != p.dtype]
    written = [parameter for parameter in group if writers[parameter]]
    early = [p for p in written if any(task.kind == "B" for task in writers[p])]
    return Pack(
        name=unit.name,
        parameters=tuple(parameter.name for parameter in group),
        trained=tuple(parameter.name for parameter in group if parameter in trained),
        readers=tuple(sorted(set().union(*(readers[parameter] for parameter in group)))),
        writers=tuple(sorted(set().union(*(writers[parameter] for parameter in group)))),
        gathered_bytes=sum(whole(p) * p.compute_dtype.itemsize for p in read if p.split),
        scattered_bytes=sum(whole(p) * p.reduce_dtype.itemsize for p in written if p.split),
        replicated_bytes=sum(whole(p) * p.reduce_dtype.itemsize for p in written if not p.split),
        stored_bytes=sum(map(stored, group)),
        trained_bytes=sum(stored(parameter) for parameter in group if parameter in trained),
        keep=None if unit.reshard is None else not unit.reshard,
        cast_bytes=sum(whole(p) * p.compute_dtype.itemsize for p in cast),
        packed_weight_bytes=sum(packed(p, p.compute_dtype) for p in read),
        packed_gradient_bytes=sum(packed(p, p.reduce_dtype, True) for p in written),
        early_gradient_bytes=sum(whole(p) * p.reduce_dtype.itemsize for p in early),
    )


def _shape(ref: Ref) -> list[int]:
    return [_torch.example_value(size) for size in ref.meta.shape]


def _flops(node: Node) -> float:
    name = node.op.overloadpacket.__name__
    shapes = [_shape(ref) for ref in node.refs()]
    if name.endswith("mm"):
        left, right = shapes[1:3] if "add" in name else shapes[:2]
        return 2 * math.prod(left) * right[-1]
    if "scaled_dot_product" in name:
        query, key = shapes[1:3] if "backward" in name else shapes[:2]
        passes = (5 if "backward" in name else 2) / (2 if node.named().get("is_causal") else 1)
        return 2 * passes * math.prod(query) * key[-2]
    if name.startswith("convolution"):
        backward = "backward" in name
        result = node.outputs[0]
        outputs = (
            math.prod(shapes[0])
            if backward or not result
            else result.meta.nbytes / result.meta.dtype.itemsize
        )
        return 2 * outputs * math.prod(shapes[2 if backward else 1][1:])
    return 0.0


def estimate(region: Region, device: Device, fused: bool) -> Cost:
    """With `fused`, as under a compiler, light results that only light operators read are free."""
    operands = [ref for sink in region.sinks for ref in sink.operands]
    kept = {*region.exports, *(ref.value for ref in operands)}
    real = set(kept)
    for node in region.nodes:
        if not fused or ir.is_heavy(node.op):
            real.update(node.results(), (ref.value for ref in node.refs()))
    real.update(region.inputs)
    last_read = {ref.value: node for node in region.nodes for ref in node.refs()}
    seconds, held, peak = 0.0, 0, 0
    counted: set[Value] = set()
    for node in region.nodes:
        made = sum(value.meta.nbytes for value in node.results() if value in real)
        reads = [ref for ref in node.refs() if ref.value in real]
        if fused and not ir.is_heavy(node.op):
            reads = [ref for ref in reads if ref.value not in counted]
            counted.update(ref.value for ref in reads)
        if moved := made + sum(min(ref.meta.nbytes, ref.value.meta.nbytes) for ref in reads):
            seconds += device.seconds(_flops(node), moved)
        held += made
        peak = max(peak, held)
        for value in {ref.value for ref in node.refs()}:
            if (
                last_read[value] is node
                and value in real
                and value not in kept
                and value not in region.inputs
            ):
                held -= value.meta.nbytes
    wire = 0
    for sink in region.sinks:
        if sink.kind == ir.PRODUCT:
            left, right = map(_shape, sink.operands)
            seconds += device.seconds(
                2 * math.prod(left) * right[1], sum(r.meta.nbytes for r in sink.operands)
            )
        elif sink.kind == ir.SCATTER:
            seconds += device.seconds(0, 3 * sink.operands[0].meta.nbytes)
        elif sink.kind in (ir.LOOKUP, ir.ROWS):
            wire += (sink.target[1] if sink.kind == ir.LOOKUP else sink.operands[0]).meta.nbytes
    inputs = tuple(Input(value.number, task, value.meta.nbytes) for value, task in region.edges())
    return Cost(seconds, max(peak, 3 * wire), inputs, wire)
