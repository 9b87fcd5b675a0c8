"""The torch.compile backend, through Dynamo, AOTAutograd and Inductor."""

import copy
import functools
import os
import re
from pathlib import Path

import models
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, rank, run
from reference import Twins, close, own_slice
from torch._dynamo.utils import counters
from torch.distributed import _functional_collectives as functional
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardweave as sw
from shardweave.compile_backend import operators


def compiled_twins(
    model, batch, options=None, loss_fn=models.next_token, backend="shardweave", **compile_options
):
    torch._dynamo.reset()
    twins = Twins("shard", model, loss_fn, batch)
    compiled = torch.compile(model, backend=backend, options=options, **compile_options)
    twins.step = lambda own: loss_fn(compiled, own).backward()
    return twins


def started(function):
    """The labels of the buckets that `function` starts."""
    communicator = operators.communicator_of(
        sw.init(device="cpu").get_group("shard").group_name, torch.device("cpu")
    )
    communicator.labels.clear()
    function()
    return list(communicator.labels)


def dumped_counts(folder, pattern):
    """How many collectives of each kind the header of a dumped graph reports."""
    (file,) = Path(folder, f"rank-{rank()}").glob(pattern)
    return {
        kind: int(count) for kind, count in re.findall(r"^# (\w+): (\d+),", file.read_text(), re.M)
    }


@on_ranks(3)
def test_sharded_model_traces_as_one_graph_for_any_backend():
    twins = compiled_twins(
        models.Language(2), models.tokens(6), backend="aot_eager", fullgraph=True
    )
    twins.check()


@on_ranks(4)
def test_a_rank_with_an_empty_shard_buckets_like_the_others():
    model = models.Stack(2, width=5)
    twins = compiled_twins(model, models.features(8, width=5), loss_fn=models.mean_square)
    assert (
        dict(model.named_parameters())["layers.0.down.weight"].to_local().shape[0]
        == (2, 2, 1, 0)[rank()]
    )
    twins.check()


@on_ranks(2)
def test_manual_buckets_regather_and_survive_code_generation(tmp_path):
    plan = ["embed", "layers.0", ["layers.1", "head"]]
    options = {"buckets": plan, "debug": str(tmp_path), "max_inflight_bytes": 1}
    twins = compiled_twins(
        models.Language(2, tied=False), models.tokens(4), options, fullgraph=True
    )
    twins.check()
    assert dumped_counts(tmp_path, "*-forward-bucket*-before.txt") == {"all_gather": 14}
    assert dumped_counts(tmp_path, "*-forward-bucket*-after.txt") == {"all_gather": 3}
    assert dumped_counts(tmp_path, "*-backward-bucket*-after.txt") == {
        "all_gather": 2,
        "reduce_scatter": 3,
    }

    with torch.profiler.profile() as profile:
        twins.step(own_slice(twins.batch, twins.mesh))
    letters = {
        "shardweave::start": "S",
        "shardweave::finish": "w",
        "aten::addmm": "x",
        "aten::mm": "x",
    }
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    order = "".join(letters.get(event.name, "") for event in events)
    # Each gather starts before the compute of the bucket before it, and is awaited only after.
    assert order.startswith("SSwSwxxwxxx"), order


@on_ranks(2)
def test_ranks_with_different_lengths_and_recompilations_keep_one_order():
    twins = compiled_twins(models.Language(1), models.tokens(4), {"bucket_bytes": 1000})
    for lengths in [(5, 9), (5, 4), (7, 6)]:  # In the second step only rank 1 recompiles.
        batches = [models.tokens(2, seed, length) for seed, length in enumerate(lengths)]
        for model in twins.both():
            model.zero_grad()
        sum(models.next_token(twins.reference, batch) / 2 for batch in batches).backward()
        labels = [started(functools.partial(twins.step, batches[rank()]))] * 2
        dist.all_gather_object(labels, labels[0])
        assert labels[0] == labels[1]
        assert 3 < len(labels[0]) < 20
        twins.check_gradients()


class Interrupted(models.Stack):
    def forward(self, x):
        x = self.layers[0](x)
        torch._dynamo.graph_break()
        return self.layers[1](x)


@on_ranks(2)
def test_graph_breaks():
    twins = compiled_twins(Interrupted(2), models.features(4), loss_fn=models.mean_square)
    assert started(twins.check)


@on_ranks(2)
def test_tensor_parallel_dtensor_code():
    torch._dynamo.reset()
    mesh = sw.init(device="cpu")["shard"]
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 8))
    reference, batch = copy.deepcopy(model), models.features(4)
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    compiled = torch.compile(model, backend="shardweave")
    assert len(started(lambda: models.mean_square(compiled, batch).backward())) == 1
    models.mean_square(reference, batch).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters()):
        close(ours.grad.full_tensor(), theirs.grad)


@on_ranks(2)
def test_mixed_dtypes_share_one_gather_bit_for_bit():
    torch._dynamo.reset()
    group = sw.init(device="cpu").get_group("shard")

    def parts(seed):
        return (
            torch.randn(3, generator=models.draw(seed)),
            torch.rand(5, generator=models.draw(seed)),
            torch.tensor([2**62 + seed, -1]),
        )

    def gather_all(cast, plain, integers):
        return [
            functional.all_gather_tensor(t, 0, group) for t in (cast.bfloat16(), plain, integers)
        ]

    results = []
    compiled = torch.compile(gather_all, backend="shardweave")
    assert len(started(lambda: results.extend(compiled(*parts(rank()))))) == 1
    for result, *halves in zip(results, parts(0), parts(1)):
        assert torch.equal(result, torch.cat(halves).to(result.dtype))
    assert [result.dtype for result in results] == [torch.bfloat16, torch.float32, torch.int64]


@on_ranks(2)
def test_frozen_weights_are_gathered_once_and_never_stale():
    torch._dynamo.reset()
    twins = Twins("shard", models.Stack(2), models.mean_square, models.features(4))
    compiled = torch.compile(twins.model, backend="shardweave", options={"freeze": True})

    def gathers():
        with torch.no_grad():
            labels = started(lambda: close(compiled(twins.batch), twins.reference(twins.batch)))
        return sum("all_gather" in label for label in labels)

    assert gathers() and not gathers()
    twins.reference.layers[0].up.weight.data[0] += 1
    if rank() == 0:  # One rank's shard, in a way that bumps no version counter.
        twins.model.get_parameter("layers.0.up.weight")._local_tensor.data[0] += 1
    assert gathers() and not gathers()


def sine_to_cosine(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
        node.target = torch.ops.aten.cos.default


@on_ranks(1)
def test_own_passes_run_at_each_stage():
    torch._dynamo.reset()
    seen = []
    passes = {
        stage: [lambda graph, stage=stage: seen.append(stage)]
        for stage in ("joint", "forward", "backward")
    }
    compiled = torch.compile(
        lambda x: x.sin(),
        backend="shardweave",
        options={"passes": {**passes, "inference": sine_to_cosine}},
    )
    x = torch.ones(3, requires_grad=True)
    compiled(x).sum().backward()
    assert seen == ["joint", "forward", "backward"]
    with torch.no_grad():
        close(compiled(x), x.cos())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bukets": []}, "no option 'bukets'. Did you mean 'buckets'"),
        ({"passes": {"foward": []}}, "Did you mean 'forward'"),
        ({"buckets": ["layers.0", "layer.1"]}, "'layer.1' matches no module.*'layers.1'"),
    ],
)
@on_ranks(2)
def test_bad_options(options, message):
    twins = compiled_twins(models.Stack(2), models.features(4), options, models.mean_square)
    with pytest.raises(Exception, match=message):
        twins.check()


def cache_hits(options):
    counters.clear()
    compiled_twins(models.Stack(1), models.features(4), options, models.mean_square).check()
    if torch.__version__ < "2.13":  # Its AOTAutograd caches no graph that unwraps a DTensor.
        return min(1, counters["inductor"]["fxgraph_cache_hit"])
    return counters["aot_autograd"]["autograd_cache_hit"]


def use_cache(folder):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / str(rank()))
    hits = [cache_hits({}), cache_hits({})]
    if rank() == 1:  # From here on only rank 0 is warm.
        for kind in ("aotautograd", "fxgraph"):
            for file in filter(Path.is_file, (folder / "1" / kind).rglob("*")):
                file.write_bytes(file.read_bytes()[:100])
    hits += [cache_hits({}), cache_hits({"bucket_bytes": 100})]
    del os.environ["TORCHINDUCTOR_CACHE_DIR"]
    return hits


def test_cache_covers_the_joint_stage_and_options_and_survives_damage(tmp_path):
    assert run(2, use_cache, folder=tmp_path) == [[0, 1, 1, 0], [0, 1, 0, 0]]
