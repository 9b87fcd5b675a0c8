"""Passes that part backward into B, which earlier segments wait for, and W, which can be put off."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from shardweave.ir import GradientTerm, Graph, GraphOutput, Node, Ref, aten
from shardweave.passes.context import Context
from shardweave.plan.workload import Task
from shardweave.state.parameter import Parameter


def split_convolution_gradients(graph: Graph, context: Context) -> None:
    """One operator computes both of a convolution's gradients; B and W need one each."""
    nodes = []
    for node in graph.nodes:
        nodes.append(node)
        if node.op is not aten.convolution_backward.default:
            continue
        *operands, (for_input, *for_weights) = node.args
        if for_input and any(for_weights):
            of_input, *of_weights = node.outputs
            second = replace(
                node, args=(*operands, [False, *for_weights]), outputs=[None, *of_weights]
            )
            for value in second.results():
                value.node = second
            node.args, node.outputs = (*operands, [True, False, False]), [of_input, None, None]
            nodes.append(second)
    graph.nodes = nodes


def split_gradient_sums(graph: Graph, context: Context) -> None:
    """A reused weight's gradient is a sum. Make each term an output, delivered where it arises."""
    outputs: list[GraphOutput] = []
    for output in graph.outputs:
        if isinstance(output, GradientTerm):
            outputs += (replace(output, operands=(term,)) for term in _terms(output.operands[0]))
        else:
            outputs.append(output)
    graph.outputs = outputs


def _terms(gradient: Ref) -> Iterator[Ref]:
    pending = [gradient]
    while pending:
        term = pending.pop()
        node = term.value.node
        if node and not term.views and _is_plain_sum(node, term):
            pending += node.args
        else:
            yield term


def _is_plain_sum(node: Node, total: Ref) -> bool:
    """Whether it adds tensors in backward, with no factor and no broadcasting."""
    if node.op is not aten.add.Tensor or node.task.kind != "B" or node.kwargs:
        return False
    # As text, since comparing symbolic sizes would add a condition on them.
    shape = str(total.meta.shape)
    return all(isinstance(each, Ref) and str(each.meta.shape) == shape for each in node.args)


def defer_weight_gradients(graph: Graph, context: Context) -> None:
    """Move to W the heavy operators that no earlier segment waits for, and what follows from them.

    Light ones stay in B: deferring a norm's gradient would hold two activations to save nothing.
    """
    readers = defaultdict(set)
    for node in graph.nodes:
        for parameter in node.parameters():
            readers[parameter].add(node.task.segment)
    for term in graph.gradient_terms():
        term.task = Task("B", _home(term, readers))
    awaited = _awaited_by_other_segments(graph)
    for node in graph.nodes:
        if node.task.kind == "B" and (
            _reads_from_w(node) or (node not in awaited and node.is_heavy)
        ):
            node.task = Task("W", node.task.segment)
    order = graph.task_order()
    for output in graph.outputs:  # One whose operand has moved to W goes with it.
        makers = (ref.value.node for ref in output.operands)
        tasks = [output.task, *(maker.task for maker in makers if maker)]
        output.task = max(tasks, key=order.__getitem__)


def _home(term: GradientTerm, readers: Mapping[Parameter, set[int]]) -> int:
    """A term may be some later segment's gradient as it is, as for a bias added last."""
    maker = term.operands[0].value.node
    made = maker.task.segment if maker else 0
    return max((segment for segment in readers[term.parameter] if segment <= made), default=made)


def _awaited_by_other_segments(graph: Graph) -> set[Node]:
    awaited = set()
    for term in graph.gradient_terms():
        maker = term.operands[0].value.node
        if maker and maker.task.segment != term.task.segment:
            awaited.add(maker)
    for node in reversed(graph.nodes):
        if node.task.kind == "B":
            makers = (ref.value.node for ref in node.refs())
            awaited.update(m for m in makers if m and (node in awaited or m.task != node.task))
    return awaited


def _reads_from_w(node: Node) -> bool:
    return any(ref.value.node and ref.value.node.task.kind == "W" for ref in node.refs())
