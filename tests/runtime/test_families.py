"""Every model family gives the one-process result in every layout."""

import math

import models
import peft
import pytest
from ranks import on_ranks
from reference import MODES, Twins, sgd

import shardweave as sw


def ranks_of(case):
    return math.prod(case["layout"])


def mesh_of(layout):
    return sw.init(pipeline=layout[0], replicate=layout[1], shard=layout[2], device="cpu")


# Three ranks split unevenly. `test_recomputation` has every family on two.
@pytest.mark.exhaustive_unless(mode="shard", layout=(1, 1, 1))
@pytest.mark.exhaustive_unless(family=models.plain)
@pytest.mark.exhaustive_unless(layout=(1, 1, 3))
@pytest.mark.parametrize("layout", [(1, 1, 1), (1, 1, 2), (1, 1, 3), (1, 1, 4)], ids=str)
@pytest.mark.parametrize("family", models.FAMILIES)
@pytest.mark.parametrize("mode", MODES)
@on_ranks(ranks_of)
def test_fsdp(mode, family, layout):
    model, loss_fn, batch_of = family(depth=2)
    Twins(mode, model, loss_fn, batch_of(12), mesh_of(layout)).train(sgd, steps=2)


@pytest.mark.parametrize("layout", [(1, 2, 1), (1, 3, 1), (1, 2, 2)], ids=str)
@pytest.mark.parametrize("reshard", [True, False])
@pytest.mark.parametrize("mode", MODES)
@on_ranks(ranks_of)
def test_ddp_and_hsdp(mode, reshard, layout):
    model, loss_fn, batch_of = models.plain(depth=3)
    options = {"microbatches": 3} if mode == "parallelize" else {}
    twins = Twins(
        mode,
        model,
        loss_fn,
        batch_of(12),
        mesh_of(layout),
        reshard_after_forward=reshard,
        **options,
    )
    twins.train(sgd)


# tests/gpu has the decoder in the other layouts.
@pytest.mark.exhaustive_unless(family=models.decoder, layout=(3, 1, 1))
@pytest.mark.exhaustive_unless(family=models.encoder_decoder, layout=(2, 1, 1))
@pytest.mark.exhaustive_unless(family=models.vision, layout=(2, 1, 2))
@pytest.mark.parametrize("layout", [(2, 1, 1), (3, 1, 1), (4, 1, 1), (2, 1, 2)], ids=str)
@pytest.mark.parametrize("family", [models.decoder, models.encoder_decoder, models.vision])
@on_ranks(ranks_of)
def test_pipelines(family, layout):
    model, loss_fn, batch_of = family()
    mesh = mesh_of(layout)
    twins = Twins("parallelize", model, loss_fn, batch_of(8), mesh, microbatches=4, schedule="zbv")
    twins.train(lambda parameters: sgd([{"params": parameters}]), steps=2)


@pytest.mark.parametrize("checkpointing", [False, True])
@on_ranks(2)
def test_one_block_spreads_over_two_stages(checkpointing):
    model, loss_fn, batch_of = models.decoder(1)
    if checkpointing:
        model.gradient_checkpointing_enable()
    mesh = mesh_of((2, 1, 1))
    twins = Twins("parallelize", model, loss_fn, batch_of(8), mesh, microbatches=4, schedule="zbv")
    twins.train(sgd, steps=2)
    segments = twins.step.plan.workload.structure.segments
    assert sum(name.startswith("model.layers.0") for name in segments) == 2


@pytest.mark.exhaustive_unless(recompute="cheap", family=[models.decoder, models.vision])
@pytest.mark.exhaustive_unless(recompute="full", family=[models.experts, models.encoder_decoder])
@pytest.mark.parametrize("recompute", ["cheap", "full"])
@pytest.mark.parametrize("family", models.FAMILIES)
@on_ranks(2)
def test_recomputation(family, recompute):
    model, loss_fn, batch_of = family(depth=2)
    Twins(
        "parallelize", model, loss_fn, batch_of(4), recompute=recompute, reshard_after_forward=True
    ).check()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_hugging_face_checkpointing_and_lora(mode, reentrant):
    model, loss_fn, batch_of = models.decoder(2)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    )
    Twins(mode, model.train(), loss_fn, batch_of(4)).train(sgd, steps=2)


@pytest.mark.parametrize(("mode", "pipeline"), [("shard", 1), ("parallelize", 2)])
@on_ranks(2)
def test_lora_on_fused_experts(mode, pipeline):
    """PEFT adds a parametrisation in each forward pass, and removes it again."""
    model, loss_fn, batch_of = models.experts()
    targets = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets))
    twins = Twins(mode, model, loss_fn, batch_of(4), mesh_of((pipeline, 1, -1)))
    twins.check()
    twins.check()
