"""From a recording to a graph in which every node and sink has its task: F, B or W."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from shardweave import ir
from shardweave.capture.recorder import Recorder
from shardweave.ir import Graph, GraphInput, Node, Ref, Sink, TensorMeta, Value, aten
from shardweave.plan.workload import Task
from shardweave.state.parameter import Parameter


def finish(
    recorder: Recorder,
    loss: Ref,
    assigned: Sequence[tuple[Any, Ref]],
    gradients: Sequence[tuple[Parameter, Ref]],
    training: bool,
) -> Graph:
    nodes = [part for node in recorder.nodes for part in _split_convolution(node)]
    writes = _writes(recorder, nodes, assigned)
    terms = [(parameter, term) for parameter, whole in gradients for term in _terms(whole)]
    nodes = _live(nodes, [loss, *recorder.unread, *(ref for _, ref in (*writes, *terms))])
    _upload_literals(nodes, recorder)
    segments, lookups = _merge_segments(nodes, recorder)
    last = Task("F", len(segments) - 1)
    sinks = [Sink(ir.LOSS, None, (loss,), last)]
    for source, ref in writes:
        producer = ref.value.node
        sinks.append(Sink(ir.WRITE, source, (ref,), producer.task if producer else last))
    for node in nodes:
        if node.task in lookups:
            target = node.args[0].value.source, node.outputs[0]
            sinks.append(Sink(ir.LOOKUP, target, (node.args[1],), node.task))
    sinks += _gradient_sinks(nodes, terms, {task.segment for task in lookups})
    return Graph(nodes, sinks, segments, training, recorder.mode)


def _split_convolution(node: Node) -> Iterator[Node]:
    """One operator computes both of a convolution's gradients; B and W need one each."""
    yield node
    if node.op is aten.convolution_backward.default and node.args[-1][0] and any(node.args[-1][1:]):
        *operands, mask = node.args
        weights = Node(
            node.op, (*operands, [False, *mask[1:]]), {}, node.task, [None, *node.outputs[1:]]
        )
        node.args, node.outputs = (*operands, [True, False, False]), [node.outputs[0], None, None]
        for value in weights.results():
            value.node = weights
        yield weights


def _upload_literals(nodes: Sequence[Node], recorder: Recorder) -> None:
    """`torch.tensor(..., device=gpu)` is a copy that stops the host. Make it once, now."""
    for node in nodes:
        if node.op is aten._to_copy.default and node.args[0].value in recorder.literals:
            ref, target = node.args[0], node.results()[0].meta.device
            if target != ref.meta.device:
                moved = ref.value.source.to(target)
                value = Value(next(recorder.numbers), TensorMeta.of(moved), source=moved)
                node.args = (Ref(value, ref.views, ref.meta._replace(device=target)),)


def _writes(
    recorder: Recorder, nodes: list[Node], assigned: Sequence[tuple[Any, Ref]]
) -> list[tuple[Any, Ref]]:
    """The state that the step changes. The graph reads a copy, so that backward sees the old value."""
    rebound = dict(assigned)
    writes = []
    for cell in recorder.inputs:
        old, source = cell.first, cell.first.source
        if cell.value is old and source not in rebound:
            continue
        if isinstance(source, GraphInput) and source.position not in recorder.state_positions:
            continue
        writes.append((source, rebound.get(source) or Ref(cell.value, (), old.meta)))
        readers = (
            i for i, node in enumerate(nodes) if any(ref.value is old for ref in node.refs())
        )
        if (at := next(readers, None)) is not None:
            outside = Ref(Value(next(recorder.numbers), old.meta, source=source), (), old.meta)
            old.source = None
            old.node = Node(aten.clone.default, (outside,), {}, nodes[at].task, [old], once=True)
            nodes.insert(at, old.node)
    return writes


def _terms(gradient: Ref) -> Iterator[Ref]:
    """A reused weight's gradient is a sum. Each term is delivered where it arises."""
    pending = [gradient]
    while pending:
        term = pending.pop()
        node = term.value.node
        is_sum = node and node.op is aten.add.Tensor and node.task.kind == "B" and not node.kwargs
        if node and is_sum and not term.views and all(_is_like(part, term) for part in node.args):
            pending += node.args
        else:
            yield term


def _is_like(part: Any, whole: Ref) -> bool:
    return isinstance(part, Ref) and str(part.meta.shape) == str(whole.meta.shape)


def _live(nodes: Sequence[Node], results: Sequence[Ref]) -> list[Node]:
    needed = {ref.value.node for ref in results}
    for node in reversed(nodes):
        if node.once or node in needed:
            needed.add(node)
            needed.update(ref.value.node for ref in node.refs())
    live = [node for node in nodes if node in needed]
    for order, node in enumerate(live):
        node.order = order
    return live


def _parameters(node: Node) -> Iterator[Parameter]:
    return (ref.value.source for ref in node.refs() if isinstance(ref.value.source, Parameter))


def _merge_segments(nodes: Sequence[Node], recorder: Recorder) -> tuple[list[str], set[Task]]:
    """Join each stretch that reads no parameter to the segment before it."""
    forward = [node for node in nodes if node.task.kind == "F"]
    occupied = {node.task.segment for node in forward}
    reading = {node.task.segment for node in forward if any(_parameters(node))}
    names: list[str] = []
    renumbered, lookups = [], set()
    has_parameters = is_sealed = False
    for index, name in enumerate(recorder.segments):
        if index in occupied:
            is_lookup = index in recorder.lookups
            if not names or is_sealed or is_lookup or (index in reading and has_parameters):
                names.append(name)
                has_parameters = False
            if index in reading:
                names[-1], has_parameters = name, True
            is_sealed = is_lookup
            if is_lookup:
                lookups.add(Task("F", len(names) - 1))
        renumbered.append(max(0, len(names) - 1))
    for node in nodes:
        node.task = node.task._replace(segment=renumbered[node.task.segment])
    return names, lookups


def _gradient_sinks(
    nodes: Sequence[Node], terms: Sequence[tuple[Parameter, Ref]], lookups: set[int]
) -> Iterator[Sink]:
    readers = defaultdict(set)
    for node in nodes:
        for parameter in _parameters(node):
            readers[parameter].add(node.task.segment)

    def home(parameter: Parameter, term: Ref) -> int:
        """A term may be some later segment's gradient as it is, as for a bias added last."""
        made = term.value.node.task.segment if term.value.node else 0
        return max((segment for segment in readers[parameter] if segment <= made), default=made)

    homes = [home(parameter, term) for parameter, term in terms]
    _defer_weight_gradients(nodes, [(term, segment) for (_, term), segment in zip(terms, homes)])
    uses = Counter(ref.value for node in nodes for ref in node.refs())
    uses.update(term.value for _, term in terms)
    for (parameter, term), segment in zip(terms, homes):
        maker = term.value.node
        if maker is None or maker.task.segment != segment or maker.task.kind == "F":
            yield Sink(ir.GRADIENT, parameter, (term,), Task("B", segment))
            continue
        views = [view.op for view in term.views]
        alone = uses[term.value] == 1
        is_rows = maker.op is aten.embedding_dense_backward.default and not maker.args[4]
        if alone and maker.op is aten.mm.default and views in ([], [aten.t.default]):
            left, right = maker.args
            operands = (right.transposed(), left.transposed()) if views else (left, right)
            yield Sink(ir.PRODUCT, parameter, operands, maker.task)
        elif is_rows and (segment in lookups or (alone and not views)):
            kind = ir.ROWS if segment in lookups else ir.SCATTER
            yield Sink(kind, (parameter, maker.args[3]), maker.args[:2], maker.task)
        else:
            yield Sink(ir.GRADIENT, parameter, (term,), maker.task)


def _defer_weight_gradients(nodes: Sequence[Node], terms: Sequence[tuple[Ref, int]]) -> None:
    """Move to W the heavy operators that no earlier segment waits for, and what follows from them.

    Light ones stay in B: deferring a norm's gradient would hold two activations to save nothing.
    """
    backward = [node for node in nodes if node.task.kind == "B"]
    awaited = {t.value.node for t, at in terms if t.value.node and t.value.node.task.segment != at}
    for node in reversed(backward):
        for ref in node.refs():
            if (source := ref.value.node) and (node in awaited or source.task != node.task):
                awaited.add(source)
    for node in backward:
        follows = any(ref.value.node and ref.value.node.task.kind == "W" for ref in node.refs())
        if follows or (node not in awaited and ir.is_heavy(node.op)):
            node.task = node.task._replace(kind="W")
