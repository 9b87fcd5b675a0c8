"""Puts loops in the place of a graph's members."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shardweave import _torch
from shardweave.axes.building import operands_of, shape_of
from shardweave.axes.flat import FlatGraph, folded_graph
from shardweave.axes.operators import Rules
from shardweave.ir import GradientTerm, Node, Ref, TensorMeta, Value, ancestry, aten
from shardweave.passes import products
from shardweave.passes.chunks import rows
from shardweave.passes.chunks.body import Body
from shardweave.passes.chunks.finding import Members, most_tokens
from shardweave.passes.chunks.loop import Loop, Result, sum_dtype
from shardweave.passes.chunks.scoring import Scoring, Support
from shardweave.passes.context import Context
from shardweave.plan import chunks
from shardweave.plan.workload import Task

_LIVE_COPIES = 3  # Of a chunk's logits, in fp32.


class _Group(NamedTuple):
    """What one loop gives, and the heads that it runs for that."""

    turn: int
    heads: frozenset[Node]
    values: list[Value]


class Looping:
    """Edits a flat graph. Afterwards `notes` says what each head's loops do."""

    def __init__(
        self,
        flat: FlatGraph,
        rules: Rules,
        found: Members,
        leaving: Sequence[Value],
        context: Context,
    ) -> None:
        """`leaving` are the values of members that others read."""
        self._flat, self._rules, self._found, self._context = flat, rules, found, context
        self._builder = flat.builder
        self._kept: dict[Node, Value] = {}
        self._kept_for: dict[Node, Support] = {}  # The tokens whose logits were kept.
        self._equals: dict[Value, Value] = {}
        self.notes: dict[Node, str] = {}
        groups = _grouped(found, leaving)
        for index, group in enumerate(groups):
            self._loop(group, [each for each in groups[index + 1 :] if each.heads & group.heads])
        for value, equal in self._equals.items():
            assert equal.node is not None
            self._builder.at(equal.node.task, equal.node.origin)
            self._builder.redefine(value, self._builder.cast(equal, value.meta.dtype))
        self._keep_gradients_wide()
        others = [node for node in flat.nodes if node not in found.members]
        flat.nodes = _in_running_order([*self._builder.take(), *others])

    def _loop(self, group: _Group, later: Sequence[_Group]) -> None:
        builder, context, found = self._builder, self._context, self._found
        heads = [node for node in found.members if node in group.heads]
        logits = [head.results()[0] for head in heads]
        builder.at(self._task_of(group), heads[0].origin)
        body = Body(builder, self._rules, found, self._kept, self._chunk_size(heads))
        for value in group.values:
            body.give(value)
        wanted = frozenset().union(*(each.heads for each in later))
        keeping = [
            value
            for head, value in zip(heads, logits)
            if head in wanted.difference(self._kept)
            and chunks.can_keep(value.meta.nbytes, context.budget)
        ]
        scored = self._scored(body, heads, later if keeping else ())
        for value in keeping:
            body.give(value)
        made = self._call(body, scored, shape_of(logits[0])[0], heads[0].origin.module)
        for value, result in zip(group.values, made):
            tokens = found.tokens_of(value)
            shaped = tokens.dims and rows.from_rows(builder, result, tokens, shape_of(value))
            self._equals[value] = shaped or result
        for head, value in zip(heads, logits):
            note = f"{_torch.example_value(body.size)} tokens at a time"
            note += ", scored ones only" if isinstance(scored, Value) else ""
            if value in keeping:
                self._kept[head] = made[len(group.values) + keeping.index(value)]
                self._kept_for[head] = scored
                note += ", keeping the logits, as the loss is no sum over tokens"
            elif head in wanted:
                note += ", twice, as the logits do not fit the budget"
            self.notes.setdefault(head, note)

    def _task_of(self, group: _Group) -> Task:
        nodes = ancestry(group.values, through=lambda value: value.node in self._found.members)
        return max((node.task for node in nodes), key=self._flat.order.__getitem__)

    def _chunk_size(self, heads: Sequence[Node]) -> int:
        context = self._context
        widths, vocabularies = zip(*(operands_of(head)[-1].meta.concrete().shape for head in heads))
        tokens, nbytes = most_tokens(heads[0], context), _LIVE_COPIES * 4 * sum(vocabularies)
        limits = chunks.GPU_LIMITS if context.is_for_gpu else chunks.HOST_LIMITS
        return chunks.tokens_per_chunk(tokens, max(widths), nbytes, limits, context.budget)

    def _scored(self, body: Body, heads: Sequence[Node], readers: Sequence[_Group]) -> Support:
        """`readers` are the loops that will read the logits which this one keeps."""
        if self._context.is_for_gpu:  # Counting them would stop the host.
            return True
        # A token that forward skips has no gradient, unless its mask is itself learnt.
        tasks = (value.node.task for group in readers for value in group.values if value.node)
        if any(task.kind == "F" for task in tasks):
            return True
        scoring = Scoring(
            self._builder, body, lambda mask: not readers or not _reads_parameters(mask)
        )
        earlier = [self._kept_for[head] for head in heads if head in self._kept]
        return scoring.all([scoring.of_results(body.results), *earlier])

    def _call(self, body: Body, scored: Support, count: object, module: str | None) -> list[Value]:
        graph = folded_graph(body.builder, [result.operands for result in body.results])
        products.choose_matmul_library(graph, self._context)
        loop = Loop(
            f"chunks of {module or 'the head'}",
            graph,
            [*body.rows, *body.constants],
            [result.kind for result in body.results],
            body.size,
            self._context.mesh.hardware,
        )
        flags = scored if isinstance(scored, Value) else None
        arguments = flags, list(body.rows.values()), list(body.constants.values())
        metas = [_meta_of(result, count) for result in body.results]
        return [value for value in self._builder.declare(loop, arguments, {}, metas) if value]

    def _keep_gradients_wide(self) -> None:
        """A weight's gradient was summed in fp32, and need not pass through half precision."""
        for output in self._flat.outputs:
            if isinstance(output, GradientTerm):
                value = output.operands[0].value
                while value not in self._equals and value.node and _is_undone(value.node):
                    (value,) = operands_of(value.node)
                if value in self._equals:
                    output.operands = (Ref.to(self._equals[value]),)


def _is_undone(node: Node) -> bool:
    """Whether a gradient term may pass it over, as the term is cast to its sum's dtype anyway."""
    is_cast = node.op is aten._to_copy.default
    return is_cast and operands_of(node)[0].meta.device == node.results()[0].meta.device


def _meta_of(result: Result, count: object) -> TensorMeta:
    first, last = (value.meta.concrete() for value in (result.operands[0], result.operands[-1]))
    if result.kind == "rows":
        return TensorMeta.contiguous([count, *first.shape[1:]], first.dtype, first.device)  # type: ignore[list-item]
    shape = (first.shape[0], last.shape[1]) if result.kind == "product" else first.shape
    return TensorMeta.contiguous(shape, sum_dtype(first.dtype), first.device)


def _reads_parameters(value: Value) -> bool:
    return any(node.opaque or any(node.parameters()) for node in ancestry([value]))


def _grouped(found: Members, leaving: Sequence[Value]) -> list[_Group]:
    """Values of one turn share a loop if they share a head. The loops come in order of turn."""
    groups: list[_Group] = []
    for value in leaving:
        member = found.made_by(value)
        joined = [g for g in groups if g.turn == member.turn and g.heads & member.heads]
        heads = member.heads.union(*(group.heads for group in joined))
        values = [each for group in joined for each in group.values]
        groups = [group for group in groups if group not in joined]
        groups.append(_Group(member.turn, heads, [*values, value]))
    return sorted(groups, key=lambda group: group.turn)


def _in_running_order(nodes: Sequence[Node]) -> list[Node]:
    """As given, but with each node put off until its operands exist."""
    waiting, readers = [], defaultdict(list)
    for index, node in enumerate(nodes):
        makers = {value.node for value in operands_of(node) if value.node}
        waiting.append(len(makers))
        for maker in makers:
            readers[maker].append(index)
    ready, ordered = [index for index, count in enumerate(waiting) if not count], []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)])
        for index in readers[ordered[-1]]:
            waiting[index] -= 1
            if not waiting[index]:
                heapq.heappush(ready, index)
    assert len(ordered) == len(nodes)
    return ordered
