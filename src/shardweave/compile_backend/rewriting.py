"""Replaces collectives by their buckets, and puts the graph in its new order."""

import operator
from collections import defaultdict, deque

import torch
from torch import fx

from shardweave.compile_backend import operators, reading
from shardweave.compile_backend.bucketing import Arrangement, Bucket
from shardweave.compile_backend.options import Options


def bucket_and_reorder(graph: fx.Graph, options: Options) -> None:
    arrangement = Arrangement(graph, options)
    if not arrangement.buckets:
        return
    output = arrangement.fixed[-1]
    starts_at = defaultdict(list)
    finishes_at = defaultdict(list)
    successors: dict[fx.Node, fx.Node] = {}
    with graph.inserting_before(output):
        for bucket in arrangement.buckets:
            start, finish = _add(graph, bucket, successors)
            starts_at[bucket.start].append((bucket, start, finish))
            finishes_at[arrangement.needed(bucket)].append(finish)
    # By user, not by result: the output reads every gradient, and is rewritten just once.
    for user in dict.fromkeys(user for wait in successors for user in wait.users):
        for name in ("args", "kwargs"):
            setattr(user, name, fx.map_arg(getattr(user, name), lambda n: successors.get(n, n)))

    order = dict.fromkeys(graph.find_nodes(op="placeholder"))

    def emit(wanted: fx.Node) -> None:
        stack = [wanted]
        while stack:
            if missing := [source for source in stack[-1].all_input_nodes if source not in order]:
                stack += reversed(missing)
            else:
                order[stack.pop()] = None

    flying: deque[tuple[fx.Node, int]] = deque()
    flying_bytes = 0
    for position, node in enumerate(arrangement.fixed):
        for bucket, start, finish in starts_at[position]:
            emit(start)
            if bucket.members[0].kind != operators.GATHER:
                flying.append((finish, bucket.nbytes))
                flying_bytes += bucket.nbytes
                while len(flying) > 1 and flying_bytes > arrangement.window_bytes:
                    emit(flying[0][0])
                    flying_bytes -= flying.popleft()[1]
        for finish in finishes_at[position]:
            emit(finish)
        if node is not output:
            emit(node)
    for node in output.all_input_nodes:
        emit(node)

    previous = None
    for node in order:
        if node.op != "placeholder":
            output.prepend(node)
        if node.target in (operators.start, operators.finish):
            node.update_arg(len(node.args) - 1, previous)
            previous = node if node.target is operators.start else previous
    unread = [node for node in graph.nodes if node not in order and node is not output]
    for node in unread:
        node.args, node.kwargs = (), {}
    for node in unread:
        graph.erase_node(node)


def _add(
    graph: fx.Graph, bucket: Bucket, successors: dict[fx.Node, fx.Node]
) -> tuple[fx.Node, fx.Node]:
    """A bucket's start and finish. Notes in `successors` what stands for each member's result."""
    first, results = bucket.members[0], [member.result for member in bucket.members]
    inputs = []
    for member in bucket.members:
        source = member.input
        # The copy into the bucket casts as it goes.
        is_cast = (
            source.target in reading.CASTS
            and set(source.kwargs) <= {"dtype"}
            and len(source.users) == 1
        )
        inputs.append(source.all_input_nodes[0] if is_cast else source)
    dtypes = operators.spell([result.dtype for result in results])
    label = f"{first.kind} of {len(inputs)} tensors" + (
        f" from {first.module}" if first.module else ""
    )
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
        successors[member.wait] = result
    return start, finish
