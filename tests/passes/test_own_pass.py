"""A new kind of communication is one pass: this file is all that the library is told of it."""

import re

import pytest
import torch
import torch.distributed as dist
from models import Stack, features, mean_square
from ranks import on_ranks
from reference import Twins

import shardweave as sw
from shardweave import passes
from shardweave.comm.endpoint import Pending
from shardweave.errors import PlanError
from shardweave.ir import Collective, Node, Ref, aten
from shardweave.plan.workload import Task


@torch.library.custom_op("testing::batch_total", mutates_args=())
def batch_total(sums: torch.Tensor) -> torch.Tensor:
    """Marks a sum that is meant to be over the whole batch, as it is in one process."""
    return sums.clone()


batch_total.register_fake(torch.empty_like)
batch_total.register_autograd(lambda context, gradient: batch_total(gradient))


class SumOverShards(Collective):
    name, axis, purpose = "batch total", "shard", "totals"

    def payload_bytes(self, node):
        return 2 * node.results()[0].meta.nbytes

    def start(self, call, operands):
        return call.communicator.all_reduce([operands[0].clone()], call.label)

    def start_idle(self, call):
        return self.start(call, [torch.zeros(8)])


def sum_over_shards(graph, context):
    for node in graph.nodes:
        if node.op is torch.ops.testing.batch_total.default:
            node.become(SumOverShards(), *node.refs())


def copy_before_gelu(graph, context):
    for node in list(graph.nodes):
        if node.op is aten.gelu.default:
            (operand,) = node.refs()
            copy = Node(aten.clone.default, (operand,), {}, node.task, node.origin)
            copy.outputs = [graph.new_value(operand.meta, copy)]
            graph.nodes.insert(graph.nodes.index(node), copy)
            node.args = (Ref.to(copy.outputs[0]),)


class Centring(Stack):
    """Each block needs a statistic of all ranks' rows, in forward and in backward."""

    def __init__(self):
        super().__init__(4)
        for layer in self.layers:
            layer.norm.register_forward_hook(lambda _, __, x: x - batch_total(x.sum(0)) / 8)


def twins_with(rewrite, mesh, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "PASSES", [*passes.PASSES, rewrite])
        return Twins("parallelize", Centring(), mean_square, features(8), mesh, **options)


@pytest.mark.exhaustive_unless(both_backends="strict")
@pytest.mark.exhaustive_unless(stages=2, recompute="full")
@pytest.mark.usefixtures("both_backends")
@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("stages", [1, 2])
@on_ranks(lambda case: 2 * case["stages"])
def test_collectives_in_the_middle_of_forward_and_backward(stages, recompute):
    mesh = sw.init(pipeline=stages, device="cpu")
    options = {"schedule": "zbv", "recompute": recompute, "reshard_after_forward": True}
    twins = twins_with(sum_over_shards, mesh, **options)
    assert "8 in the middle of compute" in str(twins.step.plan)
    assert "await collective batch total in B of layers.2" in str(twins.step.plan.program)
    twins.check()
    twins.check()  # An audit traces again, and must not mind the pass.


@on_ranks(2)
def test_without_the_pass_the_result_is_wrong():
    twins = twins_with(lambda graph, context: None, sw.init(device="cpu"))
    with pytest.raises(AssertionError, match="loss"):
        twins.check()


@on_ranks(2)
def test_ranks_whose_passes_disagree_are_told_so():
    def on_one_rank(graph, context):
        if dist.get_rank():
            sum_over_shards(graph, context)

    with pytest.raises(sw.ShardweaveError, match="rank 1 exchanges batch total"):
        twins_with(on_one_rank, sw.init(device="cpu"))


@on_ranks(1)
def test_a_pass_that_inserts_a_node(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWEAVE_DUMP", str(tmp_path))
        twins_with(copy_before_gelu, sw.init(device="cpu")).check()
    (path,) = tmp_path.glob("rank-0/graph-1/*-copy_before_gelu.txt")
    assert len(re.findall(r"(%\d+): .* = clone\(.*\n.* = gelu\(\1\)", path.read_text())) == 4


class AlongThePipeline(SumOverShards):
    axis = "pipeline"


MISTAKES = {
    r"%\d+ is read before it is made": lambda node: setattr(node, "task", Task("F", 0)),
    "there is no Task": lambda node: setattr(node, "task", Task("F", 99)),
    "the operator must be an overload": lambda node: setattr(node, "op", aten.gelu),
    "an operand is a Value, which needs Ref.to": lambda node: setattr(
        node, "args", (node.args[0].value,)
    ),
    "a result does not have this node": lambda node: setattr(node.outputs[0], "node", None),
    "the axis 'pipeline' is none of": lambda node: node.become(AlongThePipeline(), *node.refs()),
}


@pytest.mark.parametrize("message", MISTAKES)
@on_ranks(1)
def test_a_pass_that_breaks_the_graph_is_named(tmp_path, message):
    def careless(graph, context):
        *_, last = (node for node in graph.nodes if node.op is aten.gelu.default)
        MISTAKES[message](last)

    with pytest.MonkeyPatch.context() as patch:
        with pytest.raises(PlanError, match="set SHARDWEAVE_DUMP"):
            twins_with(careless, sw.init(device="cpu"))
        patch.setenv("SHARDWEAVE_DUMP", str(tmp_path))
        with pytest.raises(
            PlanError, match=f"after the pass careless: {message}.*= <?(gelu|batch)"
        ):
            twins_with(careless, sw.init(device="cpu"))


@on_ranks(1)
def test_a_collective_must_return_what_its_node_declares():
    def one_number(self, call, operands):
        return Pending(lambda: [operands[0][:1]])

    twins = twins_with(sum_over_shards, sw.init(device="cpu"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SumOverShards, "start", one_number)
        with pytest.raises(PlanError, match=r"batch total returned .*\[1\], but .* \[8\]"):
            twins.check()
