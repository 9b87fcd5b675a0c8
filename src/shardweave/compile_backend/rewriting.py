"""Replaces collectives by their buckets, and puts the graph in its new order."""

import operator
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import fx

from shardweave.compile_backend import operators, reading
from shardweave.compile_backend.bucketing import Arrangement, Bucket
from shardweave.compile_backend.options import Options


class _BucketNodes(NamedTuple):
    """The two nodes that a bucket has become."""

    bucket: Bucket
    start: fx.Node
    finish: fx.Node


def bucket_and_reorder(graph: fx.Graph, options: Options) -> None:
    """The pass: merge collectives into buckets, start each early, and wait for it late."""
    arrangement = Arrangement(graph, options)
    if not arrangement.buckets:
        return
    output = arrangement.fixed[-1]
    replacements: dict[fx.Node, fx.Node] = {}
    with graph.inserting_before(output):
        added = [_add(graph, bucket, replacements) for bucket in arrangement.buckets]
    _replace_uses(replacements)
    order = _new_order(graph, arrangement, added)
    for node in order:
        if node.op != "placeholder":
            output.prepend(node)
    _chain_starts(order)
    _erase([node for node in graph.nodes if node not in order and node is not output], graph)


def _replace_uses(replacements: dict[fx.Node, fx.Node]) -> None:
    def replaced(node: fx.Node) -> fx.Node:
        return replacements.get(node, node)

    # By user, not by result: the output reads every gradient, and is rewritten just once.
    for user in dict.fromkeys(user for old in replacements for user in old.users):
        user.args = fx.map_arg(user.args, replaced)
        user.kwargs = fx.map_arg(user.kwargs, replaced)


def _new_order(
    graph: fx.Graph, arrangement: Arrangement, added: Sequence[_BucketNodes]
) -> Collection[fx.Node]:
    """The nodes that stay, in order, without the output. Movable ones come when first read."""
    starts_at, finishes_at = defaultdict(list), defaultdict(list)
    for each in added:
        starts_at[each.bucket.start].append(each)
        finishes_at[arrangement.needed(each.bucket)].append(each)
    order = dict.fromkeys(graph.find_nodes(op="placeholder"))

    def emit(wanted: fx.Node) -> None:
        """Append a node, after those that it reads. Recursion would overflow on a deep graph."""
        stack = [wanted]
        while stack:
            if missing := [source for source in stack[-1].all_input_nodes if source not in order]:
                stack += reversed(missing)
            else:
                order[stack.pop()] = None

    # Reductions in flight hold their unsharded inputs, so the oldest ends when the window is full.
    reductions: deque[_BucketNodes] = deque()
    reduction_bytes = 0
    output = arrangement.fixed[-1]
    for position, node in enumerate(arrangement.fixed):
        for each in starts_at[position]:
            emit(each.start)
            if each.bucket.members[0].kind != operators.GATHER:
                reductions.append(each)
                reduction_bytes += each.start.meta["nbytes"]
                while len(reductions) > 1 and reduction_bytes > arrangement.window_bytes:
                    oldest = reductions.popleft()
                    emit(oldest.finish)
                    reduction_bytes -= oldest.start.meta["nbytes"]
        for each in finishes_at[position]:
            emit(each.finish)
        if node is not output:
            emit(node)
    for node in output.all_input_nodes:
        emit(node)
    return order


def _chain_starts(order: Collection[fx.Node]) -> None:
    """Set each start's and finish's last argument, `after`, to the latest start before it."""
    latest = None
    for node in order:
        if node.target in (operators.start, operators.finish):
            node.update_arg(len(node.args) - 1, latest)
        if node.target is operators.start:
            latest = node


def _erase(nodes: Sequence[fx.Node], graph: fx.Graph) -> None:
    for node in nodes:  # They may read each other, and a node with users cannot be erased.
        node.args, node.kwargs = (), {}
    for node in nodes:
        graph.erase_node(node)


def _add(graph: fx.Graph, bucket: Bucket, replacements: dict[fx.Node, fx.Node]) -> _BucketNodes:
    """Add a bucket's nodes, and note in `replacements` which stands for each member's result."""
    first, results = bucket.members[0], [member.result for member in bucket.members]
    inputs = []
    for member in bucket.members:
        source = member.input
        # The copy into the bucket casts too, so a cast that nothing else reads is dropped.
        is_cast = (
            source.target in reading.CASTS
            and set(source.kwargs) <= {"dtype"}
            and len(source.users) == 1
        )
        inputs.append(source.all_input_nodes[0] if is_cast else source)
    dtypes = operators.spell([result.dtype for result in results])
    label = f"{first.kind} of {len(inputs)} tensors"
    if first.module:
        label += f" from {first.module}"
    start = graph.call_function(
        operators.start, (inputs, dtypes, first.kind, first.group, label, None)
    )
    finish = graph.call_function(
        operators.finish, (start, inputs, dtypes, first.kind, first.ranks, first.average, None)
    )
    with first.result.fake_mode:  # type: ignore[attr-defined]
        start.meta["val"] = torch.empty((), dtype=torch.long, device="cpu")
    start.meta["nbytes"] = bucket.nbytes
    finish.meta["val"] = results
    for index, member in enumerate(bucket.members):
        result = graph.call_function(operator.getitem, (finish, index))
        result.meta["val"] = member.result
        replacements[member.wait] = result
    return _BucketNodes(bucket, start, finish)
