"""The one-process result, on 1, 2 and 4 ranks under NCCL's rules."""

import copy
import math

import internals
import models
import pytest
import ranks
import torch
from models import Language, Stack, features, mean_square, next_token, tokens
from on_device import BUDGET, device, mesh_of, moved, twins_of
from ranks import on_ranks, run
from reference import MODES, close, own_slice, sgd, stepper, whole
from torch import nn

import shardweave as sw
from shardweave.compile_backend import compile_graph
from shardweave.plan import buckets

both_ways = pytest.mark.parametrize("mode", MODES)


def ranks_of(case):
    return math.prod(case["layout"])


def decoder(depth=2):
    model, loss_fn, batch_of = models.decoder(depth, hidden_size=64)
    model.config.use_cache = False
    return model, loss_fn, batch_of


@pytest.mark.exhaustive_unless(mode="shard")
@pytest.mark.exhaustive_unless(layout=[(1, 1), (2, 2)])
@both_ways
@pytest.mark.parametrize("layout", [(1, 1), (1, 2), (1, 4), (2, 2)], ids=str)
@on_ranks(ranks_of)
def test_sharded_and_hybrid(mode, layout):
    model, loss_fn, batch_of = decoder()
    mesh = mesh_of(replicate=layout[0])
    twins = twins_of(mode, model, loss_fn, batch_of(8), mesh, reshard_after_forward=True)
    twins.train(sgd, steps=2)
    expected = nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.1)
    close(sw.clip_grad_norm_(model, 0.1), expected)


@pytest.mark.exhaustive_unless(layout=(2, 2), schedule="zbv")
@pytest.mark.parametrize(
    ("layout", "schedule"),
    [((2, 1), "zbv"), ((2, 2), "zbv"), ((4, 1), "zbv"), ((2, 2), "1f1b")],
    ids=str,
)
@on_ranks(ranks_of)
def test_pipelines(layout, schedule):
    model, loss_fn, batch_of = decoder(4)
    options = {"microbatches": 4, "schedule": schedule}
    twins = twins_of("parallelize", model, loss_fn, batch_of(8), mesh_of(layout[0]), **options)
    twins.train(sgd, steps=2)
    close(
        twins.step.evaluate(own_slice(twins.batch, twins.mesh)),
        loss_fn(twins.reference, twins.batch).detach(),
    )


@pytest.mark.exhaustive_unless(layout=(1, 2))
@pytest.mark.parametrize("layout", [(1, 2), (1, 4), (2, 2)], ids=str)
@on_ranks(ranks_of)
def test_tensor_parallelism(layout):
    model, loss_fn, batch_of = decoder()
    mesh = mesh_of(layout[0], tensor=layout[1])
    twins_of("parallelize", model, loss_fn, batch_of(8), mesh, microbatches=4).train(sgd, steps=2)


@pytest.mark.exhaustive_unless(heads=1, padding=0, ranks=2, dtype=torch.float32)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("heads", "padding"), [(4, 0), (1, 0), (2, 5)])
@pytest.mark.parametrize("ranks", [2, 4])
@on_ranks(lambda case: case["ranks"])
def test_context_parallelism(ranks, heads, padding, dtype):
    """Each way of splitting attention, on each of a GPU's kernels, at a length that none aligns with."""
    model = models.decoder(2, hidden_size=64, num_key_value_heads=heads, use_cache=False)[0]
    ids, mask = tokens(2, length=77), torch.ones(2, 77, dtype=torch.long)
    mask[0, 77 - padding :] = 0
    batch = {"input_ids": ids, "labels": ids, "attention_mask": mask}
    check_in(dtype, model, batch, mesh_of(context=ranks))


@pytest.mark.exhaustive_unless(ranks=2, dtype=torch.bfloat16)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("ranks", [2, 4])
@on_ranks(lambda case: case["ranks"])
def test_expert_parallelism(ranks, dtype):
    """Every token goes to all experts, so that rounding cannot change the routing."""
    model, _, batch_of = models.experts(num_experts_per_tok=4, use_cache=False)
    check_in(dtype, model, batch_of(8), mesh_of(expert=2), microbatches=2)


def check_in(dtype, model, batch, mesh, **options):
    options["precision"] = sw.Precision(dtype)
    twins = twins_of("parallelize", model, models.own_loss, batch, mesh, **options)
    if dtype == torch.float32:
        twins.train(sgd, steps=2)
    else:
        check_rounding(twins)


def check_rounding(twins):
    """In bf16, each gradient must be about as near to the true one as that of one process is."""
    rounded = copy.deepcopy(twins.reference).bfloat16()
    twins.step(own_slice(twins.batch, twins.mesh))
    for each in (twins.reference, rounded):
        twins.loss_fn(each, twins.batch).backward()
    for ours, exact, plain in zip(*(each.parameters() for each in (*twins.both(), rounded))):
        assert (whole(ours.grad) - exact.grad).norm() < 2 * (plain.grad - exact.grad).norm()


@on_ranks(1)
def test_a_chunked_loss():
    ids = tokens(4, length=160, vocabulary=8191)
    twins = twins_of("parallelize", Language(1, vocabulary=8191), next_token, ids)
    twins.train(sgd, steps=2)
    assert "256 tokens at a time" in twins.step.plan.summary()["chunked loss"]


@both_ways
@on_ranks(2)
def test_large_tensors_travel_unpacked_beside_small_ones(mode):
    model = Stack(2, width=384)
    assert model.layers[0].up.weight.nbytes > 2 * buckets.UNPACKED_BYTES
    twins_of(mode, model, mean_square, features(4, width=384)).train(sgd, steps=2)


@pytest.mark.parametrize("pipeline", [1, 2])
@on_ranks(2)
def test_compiled(pipeline):
    model, loss_fn, batch_of = (
        decoder() if device() == "cuda" else (Stack(4), mean_square, features)
    )
    options = {"microbatches": 2, "schedule": "zbv", "compile": True}
    twins = twins_of("parallelize", model, loss_fn, batch_of(4), mesh_of(pipeline), **options)
    twins.train(sgd, steps=2, rtol=1e-4, atol=1e-5)
    assert internals.compilations(twins.step)


@on_ranks(2)
def test_the_compile_backend():
    torch._dynamo.reset()
    twins = twins_of("shard", Stack(1), mean_square, features(4))
    compiled = torch.compile(
        twins.model, backend=compile_graph
    )  # A source tree has no entry point.
    twins.step = lambda batch: mean_square(compiled, batch).backward()
    twins.check(rtol=1e-4, atol=1e-5)


@both_ways
@pytest.mark.parametrize("shards", [1, 2])
@on_ranks(lambda case: case["shards"])
def test_bf16_is_as_near_to_fp32_as_one_process_in_bf16(mode, shards):
    model, loss_fn, batch_of = decoder()
    options = {"microbatches": 2} if mode == "parallelize" else {}
    twins = twins_of(
        mode, model, loss_fn, batch_of(8), precision=sw.Precision(torch.bfloat16), **options
    )
    check_rounding(twins)
    if mode == "parallelize":
        nodes = internals.graph_of(twins.step).nodes
        attentions = [node for node in nodes if "scaled_dot_product" in node.name]
        assert attentions and not any("efficient" in node.name for node in attentions)
        assert {node.named_arguments()["key"].meta.shape[1] for node in attentions} == {2}


@on_ranks(2)
def test_weights_of_two_dtypes_share_a_gather():
    mesh, model = mesh_of(), Stack(1)
    reference = copy.deepcopy(model).to(device())
    sw.shard(
        model,
        mesh,
        precision=sw.Precision(torch.bfloat16, overrides={nn.LayerNorm: sw.Precision()}),
    )
    dtypes, seen = {"up": torch.bfloat16, "norm": torch.float32, "down": torch.bfloat16}, {}
    for name in dtypes:
        model.layers[0].get_submodule(name).register_forward_pre_hook(
            lambda module, _, name=name: seen.update({name: module.weight.detach()})
        )
    model(features(2).to(device()))
    for name, dtype in dtypes.items():
        close(seen[name], reference.layers[0].get_submodule(name).weight.to(dtype), rtol=0, atol=0)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(64, 1))

    def forward(self, positions):
        frequencies = 0.8 ** torch.arange(64.0, device=positions.device)
        return (frequencies[None, :, None] @ positions[:, None, :]).sin() * self.scale


@on_ranks(1)
def test_tf32_does_not_round_positions():
    positions = torch.arange(8192.0)[None]
    twins = twins_of("parallelize", Rotary(), mean_square, positions)
    mean_square(twins.reference, twins.batch).backward()
    assert not any("mm" in node.name for node in internals.graph_of(twins.step).nodes)
    torch.set_float32_matmul_precision("high")
    try:
        twins.step(twins.batch)
    finally:
        torch.set_float32_matmul_precision("highest")
    twins.check_gradients()


@on_ranks(2)
def test_lengths_and_padding_that_change():
    model, loss_fn, _ = decoder(1)

    def batch(length, padding):
        ids, mask = tokens(4, length=length), torch.ones(4, length, dtype=torch.long)
        mask[:, 1 : 1 + padding] = 0
        return {"input_ids": ids, "labels": ids, "attention_mask": mask}

    twins = twins_of("parallelize", model, loss_fn, batch(8, 1))
    on_host = twins.step
    twins.step = lambda own: on_host({key: tensor.cpu() for key, tensor in own.items()})
    for length, padding in [(8, 0), (8, 2), (11, 0), (13, 0), (13, 3)]:
        twins.check(moved(batch(length, padding)))


@pytest.mark.parametrize("compile", [False, True])
@on_ranks(1)
def test_attention_dropout_draws_what_one_process_would(compile):
    if compile and ranks.backend != "nccl":
        model, loss_fn, batch = Stack(2, dropout=0.2), mean_square, features(4)
    else:
        model, loss_fn, batch_of = models.gpt2(dropout=0.2)
        batch = batch_of(4)
    twins = twins_of("parallelize", model, loss_fn, batch, compile=compile, recompute="full")
    torch.manual_seed(1)
    expected = loss_fn(twins.reference, twins.batch)
    expected.backward()
    torch.manual_seed(1)
    close(twins.step(twins.batch), expected.detach())
    twins.check_gradients(rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("pipeline", [1, 2])
@on_ranks(2)
def test_resuming_with_dropout_is_exact(pipeline, tmp_path):
    mesh, plans = mesh_of(pipeline), []

    def losses(steps, seed, load=False):
        torch.manual_seed(seed)
        model = Language(2, dropout=0.3)
        options = {"microbatches": 2, "memory_budget": BUDGET, "plan": plans[0] if plans else None}
        step = stepper("parallelize", model, next_token, tokens(2), mesh, **options)
        plans.append(step.plan.to_json())
        optimizer, found = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True), []
        if load:
            sw.load(tmp_path, model, optimizer)
        for _ in range(steps):
            found.append(step(own_slice(torch.randint(13, (4, 6)), mesh)))
            optimizer.step()
            optimizer.zero_grad()
        sw.save(tmp_path, model, optimizer, asynchronous=True).wait()
        return [float(loss) for loss in found]

    assert losses(4, 0) == losses(2, 0) + losses(2, 99, load=True)


def weights_from_meta():
    mesh = mesh_of()
    with torch.device("meta"):
        model = decoder()[0]
    return {name: each.tolist() for name, each in sw.full_state_dict(sw.shard(model, mesh)).items()}


def test_a_meta_model_starts_the_same_in_every_layout():
    first, *others = (state for size in (1, 2) for state in run(size, weights_from_meta))
    assert all(state == first for state in others)


@both_ways
@on_ranks(2)
def test_torchs_default_device_changes_nothing(mode, tmp_path):
    mesh = mesh_of()
    saved, fresh = (twins_of(mode, Stack(2), mean_square, features(4), mesh) for _ in range(2))
    optimizer = saved.train(torch.optim.AdamW, steps=1)
    restored = torch.optim.AdamW(fresh.model.parameters())
    # Whatever is made on the meta device for want of a name has no values, which cannot be missed.
    with torch.device("cuda" if ranks.backend == "nccl" else "meta"):
        sw.save(tmp_path, saved.model, optimizer, extra=torch.arange(3, device="cpu"))
        extra = sw.load(tmp_path, fresh.model, restored)
        fresh.step(own_slice(fresh.batch, mesh))
        state = sw.full_state_dict(fresh.model)
    assert extra.tolist() == [0, 1, 2]
    close(state, sw.full_state_dict(saved.model), rtol=0, atol=0)
    assert {float(each["step"]) for each in restored.state.values()} == {1}
