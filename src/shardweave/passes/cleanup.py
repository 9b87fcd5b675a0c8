"""Passes that take needless work out of a step."""

from torch import Tensor

from shardweave.ir import Graph, Ref, TensorMeta, aten
from shardweave.passes.context import Context


def remove_dead_code(graph: Graph, context: Context) -> None:
    """Drop the nodes that no output needs, unless they have an effect."""
    graph.remove_dead_nodes()


def upload_literals(graph: Graph, context: Context) -> None:
    """`torch.tensor(..., device=gpu)` is a copy that stops the host. Make it once, now."""
    for node in graph.nodes:
        if node.op is not aten._to_copy.default:
            continue
        ref: Ref = node.args[0]
        literal, target = ref.value.source, node.results()[0].meta.device
        if ref.value.is_literal and isinstance(literal, Tensor) and target != ref.meta.device:
            moved = literal.to(target)
            value = graph.new_value(TensorMeta.of(moved), source=moved)
            node.args = (Ref(value, ref.views, ref.meta._replace(device=target)),)
