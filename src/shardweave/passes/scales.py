"""Moves a constant factor from a wide gradient to the narrow matrices that it is multiplied by.

An adapter adds `scale * (h @ B.T)` to its layer's result. Backward then writes a scaled copy of the
whole gradient, and holds it until W, only to multiply it by `B` and by `h`. Those are far smaller.
"""

from collections import defaultdict

from shardweave.ir import Graph, Node, Ref, Value, aten
from shardweave.passes.context import Context
from shardweave.state.parameter import Parameter

# A weight is narrow if it has this many rows for each column.
_ROWS_PER_COLUMN = 4


def scale_narrow_operands(graph: Graph, context: Context) -> None:
    """`(g * scale) @ B` becomes `g @ (B * scale)`, where nothing but products reads `g * scale`."""
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for ref in node.refs():
            readers[ref.value].append(node)
    leaving = {ref.value for output in graph.outputs for ref in output.operands}
    scalings: dict[Node, Node] = {}  # By the product that reads each.
    for node in filter(_scales_a_gradient, graph.nodes):
        (scaled,) = node.results()
        products = readers[scaled]
        if (
            scaled not in leaving
            and all(_reads_on_the_left(product, node) for product in products)
            and any(_is_narrow_weight(product.args[1]) for product in products)
        ):
            scalings.update(dict.fromkeys(products, node))
    nodes = []
    for node in graph.nodes:
        if node in scalings:
            nodes.append(_move_scale(graph, scalings[node], node))
        nodes.append(node)
    graph.nodes = nodes
    graph.remove_dead_nodes()


def _scales_a_gradient(node: Node) -> bool:
    if node.op is not aten.mul.Tensor or node.task.kind != "B":
        return False
    gradient, factor = node.args
    if not isinstance(gradient, Ref) or not isinstance(factor, int | float):
        return False
    # The products' views must suit both. As text, since comparing symbolic sizes adds conditions.
    return str(gradient.meta) == str(node.results()[0].meta)


def _reads_on_the_left(product: Node, scaling: Node) -> bool:
    if product.op is not aten.mm.default or product.task != scaling.task:
        return False
    left, right = product.refs()
    return left.value.node is scaling and right.value.node is not scaling


def _is_narrow_weight(ref: Ref) -> bool:
    """Only a weight may decide, since what a region reads must not depend on the batch's shape."""
    maker = ref.value.node
    stored = maker.args[0].value if maker and maker.op is aten._to_copy.default else ref.value
    rows, columns = ref.meta.concrete().shape
    return isinstance(stored.source, Parameter) and rows >= _ROWS_PER_COLUMN * columns


def _move_scale(graph: Graph, scaling: Node, product: Node) -> Node:
    """Returns the node that scales the product's right operand."""
    gradient, factor = scaling.args
    left, right = product.refs()
    moved = Node(aten.mul.Tensor, (right, factor), {}, product.task, product.origin)
    scaled = graph.new_value(right.meta.resized(right.meta.shape), moved)
    moved.outputs = [scaled]
    product.args = Ref(gradient.value, (*gradient.views, *left.views), left.meta), Ref.to(scaled)
    return moved
