"""Estimates a region's time and memory from its operators alone, with nothing run."""

import math

from shardweave.ir import GradientTerm, Node, Value
from shardweave.ir.regions import Region
from shardweave.plan.machine import Device
from shardweave.plan.workload import Cost, Input


def estimate(region: Region, device: Device, fused: bool) -> Cost:
    """With `fused`, as under a compiler, light results that only light operators read are free."""
    inputs = tuple(Input(value.number, part, value.meta.nbytes) for value, part in region.edges)
    if (node := region.collective) and (collective := node.collective):
        return Cost(0.0, collective.peak_bytes(node), inputs, collective.payload_bytes(node))
    results = {*region.exports, *(ref.value for each in region.outputs for ref in each.operands)}
    in_memory = {*results, *region.inputs}
    for node in region.nodes:
        if not fused or node.is_heavy or node.opaque:
            in_memory.update(node.results(), (ref.value for ref in node.refs()))
    temporaries = in_memory - results - region.inputs.keys()
    seconds = _seconds(region, device, fused, in_memory)
    return Cost(seconds, _peak_bytes(region, in_memory, temporaries), inputs)


def _made_bytes(node: Node, in_memory: set[Value]) -> int:
    return sum(value.meta.nbytes for value in node.results() if value in in_memory)


def _seconds(region: Region, device: Device, fused: bool, in_memory: set[Value]) -> float:
    seconds = 0.0
    counted: set[Value] = set()  # A fused kernel reads each of its inputs once.
    for node in region.nodes:
        if node.opaque:
            seconds += node.opaque.seconds(device)
            continue
        reads = [ref for ref in node.refs() if ref.value in in_memory]
        if fused and not node.is_heavy:
            reads = [ref for ref in reads if ref.value not in counted]
            counted.update(ref.value for ref in reads)
        read_bytes = sum(min(ref.meta.nbytes, ref.value.meta.nbytes) for ref in reads)
        if moved_bytes := _made_bytes(node, in_memory) + read_bytes:
            seconds += device.seconds(_flops(node), moved_bytes)
    for output in region.outputs:
        if isinstance(output, GradientTerm) and (work := output.work()):
            seconds += device.seconds(*work)
    return seconds


def _peak_bytes(region: Region, in_memory: set[Value], temporaries: set[Value]) -> int:
    last_reader = {ref.value: node for node in region.nodes for ref in node.refs()}
    held = peak = 0
    for node in region.nodes:
        held += _made_bytes(node, in_memory)
        peak = max(peak, held)
        for value in {ref.value for ref in node.refs()}:
            if last_reader[value] is node and value in temporaries:
                held -= value.meta.nbytes
    return peak


def _flops(node: Node) -> float:
    if not node.is_heavy:
        return 0.0
    name = node.name
    is_backward = "backward" in name
    shapes = [ref.meta.concrete().shape for ref in node.refs()]
    if name.endswith("mm"):
        left, right = shapes[1:3] if "add" in name else shapes[:2]
        return 2 * math.prod(left) * right[-1]
    if "scaled_dot_product" in name:
        query, key = shapes[1:3] if is_backward else shapes[:2]
        products = 5 if is_backward else 2
        visible = 0.5 if node.named_arguments().get("is_causal") else 1
        return 2 * products * visible * math.prod(query) * key[-2]
    if name.startswith("convolution"):
        result = None if is_backward else node.outputs[0]
        outputs = result.meta.concrete().shape if result else shapes[0]
        weight = shapes[2] if is_backward else shapes[1]
        return 2 * math.prod(outputs) * math.prod(weight[1:])
    return 0.0
