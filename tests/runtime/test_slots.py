"""Collectives along the tensor axis, put in by a toy pass: graphs may differ, and compute hides them."""

import contextlib
import json
import warnings
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from models import Block, Stack, decoder, features, mean_square
from ranks import on_ranks
from reference import Twins
from torch import nn

import shardweave as sw
from shardweave import passes
from shardweave.errors import PlanError
from shardweave.ir import Collective, Node, Ref, aten
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.passes import backward, tensor
from shardweave.plan import search

NORMS = (aten.native_layer_norm.default, aten.native_layer_norm_backward.default)


class Mean(Collective):
    """Of a value that all ranks along the axis have, so it must come back as it was."""

    name, axis = "mean", "tensor"

    def payload_bytes(self, node):
        return 2 * node.results()[0].meta.nbytes

    def start(self, call, operands):
        share = operands[0].contiguous() / call.communicator.size
        return call.communicator.all_reduce([share], call.label)


def exchange_around_norms(graph, context):
    """As under sequence parallelism, a block has two collectives with little between them."""

    def exchange(operand, result, beside):
        node = Node(Mean(), (operand,), {}, beside.task, beside.origin)
        node.outputs, result.node = [result], node
        return node

    nodes = []
    for node in graph.nodes:
        if node.op not in NORMS or node.outputs[0] is None:
            nodes.append(node)
            continue
        operand, result = node.args[0], node.outputs[0]
        arrived, own = graph.new_value(operand.meta), graph.new_value(result.meta, node)
        node.args, node.outputs = (Ref.to(arrived), *node.args[1:]), [own, *node.outputs[1:]]
        nodes += [exchange(operand, arrived, node), node, exchange(Ref.to(own), result, node)]
    graph.nodes = nodes
    for term in graph.gradient_terms():  # Each rank has all of it, and the two are summed.
        (whole,) = term.operands
        half = Node(aten.mul.Tensor, (whole, 0.5), {}, term.task, whole.value.node.origin)
        half.outputs = [graph.new_value(whole.meta, half)]
        graph.nodes.append(half)
        term.operands = (Ref.to(half.outputs[0]),)


@contextlib.contextmanager
def toy_pass():
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "With tensor=2, each rank still does 100%")
        at = passes.PASSES.index(tensor.split_tensors)
        later = [backward.defer_weight_gradients, exchange_around_norms]
        patch.setattr(passes, "PASSES", [*passes.PASSES[:at], *later])
        yield


class Repeating(Block):
    def forward(self, x, twice):
        x = super().forward(x)
        return super().forward(x) if twice else x


class Branching(nn.Module):
    """A batch may skip the tower, and may run each block's body twice."""

    def __init__(self):
        super().__init__()
        self.tower = Stack(2)
        self.layers = nn.ModuleList(Repeating() for _ in range(3))

    def forward(self, x, image=None, twice=False):
        if image is not None:
            x = x + self.tower(image)
        for layer in self.layers:
            x = layer(x, twice)
        return x


def branching_loss(model, batch):
    return model(**batch).square().mean()


def branching_twins(example, mesh, **options):
    """With a weight, micro-batches count equally however they are dealt to the ranks."""

    def weighted(model, batch):
        return branching_loss(model, batch), 1

    twins = Twins("parallelize", Branching(), weighted, example, mesh, **options)
    twins.loss_fn = branching_loss
    return twins


def batch_of(seed, image=False, twice=False):
    batch = {"x": features(4, seed), "twice": twice}
    return batch | {"image": features(4, seed + 100)} if image else batch


@contextlib.contextmanager
def hiding(**wanted):
    """Tiny tensors would make a toss-up of the choice between orders, so settle it."""
    closest = search.closest

    def settled(workload, machine, request):
        plan = closest(workload, machine, request)
        choices = replace(plan.choices, **wanted)
        return search.assemble(workload, machine, plan.schedule, choices, request.owners)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "closest", settled)
        yield


LAYOUTS = {
    "alone": ({}, {"recompute": "full"}),
    "sharded": ({"shard": 2}, {"reshard_after_forward": True}),
    "1f1b": ({"pipeline": 2}, {"schedule": "1f1b"}),
    "zbv": ({"pipeline": 2}, {"schedule": "zbv", "recompute": "cheap"}),
}


@pytest.mark.exhaustive_unless(both_backends="strict", layout="sharded", paired=True)
@pytest.mark.exhaustive_unless(both_backends="gloo", layout="zbv", paired=True)
@pytest.mark.usefixtures("both_backends")
@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(lambda case: 2 if case["layout"] == "alone" else 4)
def test_micro_batches_may_have_other_collectives_than_each_other(layout, paired):
    sizes, options = LAYOUTS[layout]
    mesh = sw.init(tensor=2, device="cpu", **sizes)
    parts = [batch_of(0), batch_of(1, twice=True), batch_of(2, image=True)]
    with toy_pass(), hiding(filled=True, paired=paired):
        twins = branching_twins(parts[2], mesh, **options)
        twins.check_parts(parts)  # With two data ranks, one has fewer micro-batches as well.
    plan = twins.step.plan
    structure = plan.workload.structure
    forward = [
        structure.segments[c.part.segment] for c in structure.collectives if c.part.kind == "F"
    ]
    assert (forward.count("layers.1"), forward.count("tower.layers.1")) == (4, 2)
    assert "W of tower.layers.1, part 2" in str(plan.program)
    assert ("of a pair" in plan.summary()["overlap"]) == paired


@pytest.mark.exhaustive_unless(both_backends="gloo", layout="alone")
@pytest.mark.usefixtures("both_backends")
@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(lambda case: 2 if case["layout"] == "alone" else 4)
def test_a_split_decoder_in_pairs(layout):
    sizes, options = LAYOUTS[layout]
    mesh = sw.init(tensor=2, device="cpu", **sizes)
    model, loss_fn, text = decoder(depth=2)
    with hiding(filled=True, paired=True):
        twins = Twins("parallelize", model, loss_fn, text(8), mesh, microbatches=2, **options)
        twins.check()
    assert any(
        part.kind == "W" and part.number for part in twins.step.plan.workload.structure.parts
    )


@on_ranks(2)
def test_shared_memory_holds_several_collectives_in_flight():
    communicator = ParallelMesh.of(sw.init(tensor=2, device="cpu")).along("tensor")
    assert communicator.shared_memory
    own = communicator.index

    def start(number):
        rows = torch.full((2, 2**15), float(number + own))
        return communicator.reduce_scatter([rows], f"sum {number}")

    flying = {number: start(number) for number in range(3)}
    # Out of order, while later ones look for free memory.
    for following, number in enumerate((1, 0, 3, 2, 5, 4), start=3):
        (total,) = flying.pop(number).wait()
        assert total.eq(2 * number + 1).all()
        if following < 6:
            flying[following] = start(following)


@on_ranks(2)
def test_micro_batches_that_update_state_run_in_order():
    mesh = sw.init(tensor=2, device="cpu")
    requests, closest = [], search.closest

    def spy(workload, machine, request):
        requests.append(request)
        return closest(workload, machine, request)

    def step(**options):
        model = nn.Sequential(nn.BatchNorm1d(8), Stack(2))
        options |= {"microbatches": 2, "compile": False}
        return model, sw.parallelize(model, mean_square, features(8), mesh, **options)

    with toy_pass(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "closest", spy)
        model, first = step()
        saved = json.loads(first.plan.to_json())
        assert all(request.is_sequential for request in requests)
        assert not saved["choices"]["paired"]

        model.eval()  # The same parts, but now with no update.
        first(features(8))
        assert dist.get_rank() or not requests[-1].is_sequential

        saved["choices"]["paired"] = True
        with pytest.raises(PlanError, match="in pairs, but this step updates state"):
            step(plan=json.dumps(saved))
