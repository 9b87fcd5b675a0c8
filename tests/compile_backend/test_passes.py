"""Seeded random graphs keep their results through the backend's passes."""

import functools
import random
from pathlib import Path

import torch
from models import features
from ranks import on_ranks, rank
from reference import close
from torch.fx.experimental.proxy_tensor import make_fx

import shardweave as sw
from shardweave.compile_backend import bucketing, operators
from shardweave.compile_backend.options import Options, _source_digest
from shardweave.compile_backend.pipeline import run_passes, traffic

functional = torch.ops._c10d_functional
NOTES = []
_library = torch.library.Library("testing", "FRAGMENT")
_library.define("note(Tensor x, int number) -> ()")
_library.impl("note", lambda x, number: NOTES.append(number), "CompositeExplicitAutograd")
torch.library.register_fake("testing::note", lambda x, number: None, lib=_library)
torch.fx.node.has_side_effect(torch.ops.testing.note.default)


@functools.cache
def group():
    return sw.init(device="cpu").get_group("shard").group_name


def gather(x):
    return functional.wait_tensor(functional.all_gather_into_tensor(x, 2, group()))


def scatter(x, op="sum"):
    return functional.wait_tensor(functional.reduce_scatter_tensor(x, op, 2, group()))


def summed(x, op="sum"):
    return functional.wait_tensor(functional.all_reduce(x, op, group()))


def rewritten(function, inputs, **options):
    """The graph after the passes, once it has given the same results and effects as before."""
    group()  # It is cached, since a mesh cannot be read while tracing.
    module = make_fx(function, tracing_mode="fake")(*inputs)
    outcomes = []
    for _ in range(2):
        NOTES.clear()
        own = [tensor.clone() for tensor in inputs]
        outcomes.append((module(*own), own, list(NOTES)))
        if len(outcomes) == 1:
            run_passes("inference", module.graph, Options.check(options))
            module.graph.lint()
            module.recompile()
    close(*outcomes, rtol=0, atol=0)
    return module.graph


def inputs_of(count):
    return [features(4, 10 * index + rank(), width=4) for index in range(count)]


MOVES = [
    lambda a, b: gather(a)[1:5],
    lambda a, b: gather(a.bfloat16()).float()[2:6],
    lambda a, b: gather(scatter(a)),
    lambda a, b: scatter(torch.cat([a, b]), "avg"),
    lambda a, b: summed(a),
    lambda a, b: summed(a, "max"),
    lambda a, b: (a @ b).tanh(),
    lambda a, b: a + b,
    lambda a, b: (a / 2).t().contiguous(),
]


@on_ranks(2)
def test_random_graphs_are_unchanged():
    merged = 0
    for seed in range(60):

        def program(*inputs, seed=seed):
            draw, values = random.Random(seed), list(inputs)
            for number in range(draw.randint(3, 30)):
                values.append(draw.choice(MOVES)(draw.choice(values), draw.choice(values)))
                if draw.random() < 0.05:
                    torch.ops.testing.note(draw.choice(values), number)
            results = [value.clone() for value in draw.sample(values, 4)]
            inputs[0].copy_(values[-1])
            return results

        sizes = random.Random(seed).choices([1, 300, 10**6], k=2)
        graph = rewritten(program, inputs_of(4), bucket_bytes=sizes[0], max_inflight_bytes=sizes[1])
        merged += sum(
            len(node.args[0]) > 1 for node in graph.nodes if node.target is operators.start
        )
    assert merged > 20


@on_ranks(2)
def test_dependent_collectives_stay_apart_and_repeated_ones_merge():
    def program(a, b):
        return gather(gather(a.double())).sin(), gather(b).cos(), gather(b).tan()

    graph = rewritten(program, inputs_of(2))
    assert [len(node.args[0]) for node in graph.nodes if node.target is operators.start] == [2, 1]
    assert not graph.find_nodes(op="call_function", target=torch.ops.aten._to_copy.default)


@on_ranks(2)
def test_no_collective_crosses_an_operator_with_effects():
    def program(a, b):
        first = gather(a)
        torch.ops.testing.note(a, 1)
        return first @ gather(b).t()

    watched = (operators.start, operators.finish, torch.ops.testing.note.default)
    order = [
        watched.index(n.target)
        for n in rewritten(program, inputs_of(2)).nodes
        if n.target in watched
    ]
    assert order == [0, 1, 2, 0, 1]


@on_ranks(2)
def test_buffers_in_flight_do_not_grow_with_depth():
    def program(x, *weights):
        gradients = []
        for weight in weights:
            x = (x @ gather(weight)[:4]).tanh()
            gradients.append(scatter(x.t() @ x))
        return gradients

    peaks = []
    for depth in (16, 48):
        graph = rewritten(program, inputs_of(1 + depth), bucket_bytes=128, max_inflight_bytes=256)
        assert traffic(graph)["all_gather"] == (depth, 128 * depth)
        in_flight, peak = 0, 0
        for node in graph.nodes:
            if node.target is operators.start:
                in_flight += node.meta["nbytes"]
            elif node.target is operators.finish:
                in_flight -= node.args[0].meta["nbytes"]
            peak = max(peak, in_flight)
        peaks.append(peak)
    assert 256 < peaks[0] == peaks[1] <= 3 * 256


def test_the_cache_key_covers_the_source_of_the_passes(monkeypatch):
    read_text = Path.read_text

    def read_edited(path, **options):
        text = read_text(path, **options)
        return text + "# edited" if path.samefile(bucketing.__file__) else text

    before = _source_digest()
    monkeypatch.setattr(Path, "read_text", read_edited)
    assert _source_digest.__wrapped__() != before
