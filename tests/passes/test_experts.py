"""Expert parallelism gives the result of one process, however the tokens are routed."""

import math

import models
import pytest
import torch
from models import IS_TRANSFORMERS_5_17, experts, own_loss, tokens
from ranks import on_ranks
from reference import Twins, close, notes_of, sgd
from torch import nn

import shardweave as sw
from shardweave.errors import RankError, UsageError


def text(rows, length=7, seed=0):
    ids = tokens(rows, seed + length, length)
    return {"input_ids": ids, "labels": ids}


def twins_of(model, batch=None, loss_fn=own_loss, layout=None, **options):
    mesh = sw.init(device="cpu", **{"expert": 2} | (layout or {}))
    return Twins("parallelize", model, loss_fn, batch or text(4), mesh, **options)


def expert_groups(twins):
    groups = twins.step.plan.workload.structure.groups
    return [group for group in groups if group.parameters[0].endswith("experts.gate_up_proj")]


@pytest.mark.exhaustive_unless(both_backends="gloo", family=models.deepseek)
@pytest.mark.exhaustive_unless(both_backends="strict", family=models.gpt_oss)
@pytest.mark.usefixtures("both_backends")
@pytest.mark.parametrize("family", models.MIXTURES)
@on_ranks(2)
def test_experts_stay_and_tokens_travel(family):
    twins = twins_of(family()[0])
    twins.train(sgd, steps=2)
    (remark,) = notes_of(twins, "experts").values()
    assert remark in ("2 of 4 on each rank", "4 of 8 on each rank")
    assert [group.gathered_bytes for group in expert_groups(twins)] == [0, 0]
    collectives = twins.step.plan.workload.structure.collectives
    verbs = [each.name.split()[0] for each in collectives if not each.is_replay]
    assert verbs == ["dispatch", "combine"] * 4
    own = {
        name: rows.tensor_split(2)[sw.data_rank(twins.mesh)[0]] for name, rows in text(4).items()
    }
    close(twins.step.evaluate(own), own_loss(twins.reference, text(4)).detach())


@pytest.mark.skipif(IS_TRANSFORMERS_5_17, reason="its router loss uses bincount, so runs eagerly")
@pytest.mark.exhaustive_unless(family=models.qwen_experts)
@pytest.mark.parametrize("family", [experts, models.qwen_experts, models.gpt_oss])
@on_ranks(2)
def test_router_losses_are_those_of_each_microbatch(family):
    parts = [text(2, seed=seed) | {"output_router_logits": True} for seed in range(4)]
    model = family()[0]
    model.router_aux_loss_coef = 1.0
    twins_of(model, parts[0]).check_parts(parts)


@pytest.mark.usefixtures("both_backends")
@pytest.mark.parametrize("chosen", [(0, 1), (1, 3)])
@on_ranks(2)
def test_ranks_and_experts_that_get_no_tokens(chosen):
    model = models.gpt_oss(1)[0]
    model.model.layers[0].mlp.router.bias.data[list(chosen)] += 9
    twins = twins_of(model)
    twins.check()
    reached = twins.reference.model.layers[0].mlp.experts.down_proj.grad.flatten(1).any(1)
    assert tuple(reached.nonzero().flatten().tolist()) == chosen


@on_ranks(2)
def test_the_budget_counts_the_worst_imbalance():
    twins = twins_of(experts(1)[0], recompute="none")
    plan = twins.step.plan
    dispatch = next(
        each.part for each in plan.workload.structure.collectives if each.part.kind == "F"
    )
    costs = plan.workload.costs["none"]
    arrived = max(
        each.nbytes for each in costs[dispatch.after(1)].inputs if each.producer == dispatch
    )
    all_rows, row_bytes = 4 * 7 * 2, 16 * 4
    flag_bytes = 1 if IS_TRANSFORMERS_5_17 else 0  # It masks rows, so a flag travels with each.
    assert arrived == all_rows * row_bytes
    assert costs[dispatch].payload_bytes == all_rows * (row_bytes + flag_bytes) // 2


@pytest.mark.exhaustive_unless(compile=False, recompute="full")
@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("compile", [False, True])
@on_ranks(2)
def test_ranks_with_other_lengths_and_fewer_microbatches(compile, recompute):
    twins = twins_of(models.gpt_oss(1)[0], compile=compile, recompute=recompute)
    index, _ = sw.data_rank(twins.mesh)
    twins.check_parts([text(2, 5), text(1, 9), text(3, 4), text(2, 8)])

    def weighted(model, batch):
        count = batch["labels"][:, 1:].numel()
        output = model(**batch)
        return sw.Result(output.loss * count, weight=count, outputs=output.logits[:, 0])

    twins = twins_of(models.gpt_oss(2)[0], loss_fn=weighted, compile=compile, recompute=recompute)
    parts = [text(1, seed=seed) for seed in range(4)]
    expected = own_loss(
        twins.reference, {key: torch.cat([p[key] for p in parts]) for key in parts[0]}
    )
    expected.backward()
    own = parts[1:] if index else parts[:1]
    close(twins.step(microbatches=own), expected.detach())
    twins.check_gradients()
    assert len(twins.step.outputs) == len(own)


@pytest.mark.exhaustive_unless(both_backends="strict", count=[2, 8])
@pytest.mark.usefixtures("both_backends")
@pytest.mark.parametrize("count", [2, 4, 6, 8])
@on_ranks(4)
def test_more_shards_than_expert_ranks(count):
    """Two experts are stored along another dimension, or are too small to shard, and six unevenly."""
    twins = twins_of(experts(1, count)[0])
    twins.train(sgd, steps=2)
    weights = twins.reference.model.layers[0].mlp.experts
    assert expert_groups(twins)[0].gathered_bytes < 0.7 * sum(
        p.nbytes for p in weights.parameters()
    )


def with_a_penalty(model, batch):
    return own_loss(model, batch) + model.model.layers[0].mlp.experts.down_proj.square().sum()


@on_ranks(2)
def test_something_else_may_read_the_experts():
    twins = twins_of(experts()[0], loss_fn=with_a_penalty, recompute="full")
    twins.check()
    for model in twins.both():
        model.set_experts_implementation("batched_mm")
    twins.check()
    close(twins.model(**text(2)).logits, twins.reference(**text(2)).logits)


@on_ranks(2)
def test_frozen_experts_with_adapters_elsewhere():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    twins_of(get_peft_model(experts()[0], config), recompute="full").check()


LAYOUTS = [
    {"replicate": 2},
    {"context": 2},
    {"tensor": 2},
    {"pipeline": 2, "schedule": "1f1b"},
    {"pipeline": 2, "schedule": "zbv"},
    {"context": 2, "tensor": 2},
    {"context": 2, "pipeline": 2, "schedule": "zbv"},
]


@pytest.mark.exhaustive_unless(both_backends="gloo", layout=LAYOUTS[4], family=experts)
@pytest.mark.exhaustive_unless(both_backends="strict", layout=LAYOUTS[1], family=experts)
@pytest.mark.usefixtures("both_backends")
@pytest.mark.parametrize("family", [experts, models.gpt_oss])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@on_ranks(lambda case: 2 * math.prod(n for n in case["layout"].values() if isinstance(n, int)))
def test_with_other_axes_recomputation_and_clipping(layout, family):
    sizes = {axis: size for axis, size in layout.items() if axis != "schedule"}
    options = {"schedule": layout.get("schedule", "auto"), "microbatches": 2, "recompute": "full"}
    model = family(3 if "pipeline" in sizes else 1)[0]
    twins = twins_of(model, text(8), layout=sizes, **options)
    twins.check()
    assert set(notes_of(twins, "experts").values()) == {"2 of 4 on each rank"}
    expected = nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.1)
    close(sw.clip_grad_norm_(twins.model, 0.1), expected)
    twins.check_gradients()


@on_ranks(4)
def test_sizes_that_cannot_work_are_refused_with_those_that_would():
    with pytest.raises(UsageError, match=r"expert=3 does not divide .* Use expert=1, 2 or 4"):
        sw.init(expert=3, device="cpu")
    model = experts(1, 6)[0]
    with pytest.raises(UsageError, match=r"expert=4 does not divide the 6 .* use expert=1 or 2"):
        twins_of(model, layout={"expert": 4})
    twins_of(model).check()
    with pytest.raises(UsageError, match="has no fused experts"):
        twins_of(models.decoder(1)[0])
    with pytest.raises(UsageError, match=r"along the expert axis\. Use parallelize"):
        sw.shard(experts(1)[0], sw.init(expert=2, device="cpu"))


@on_ranks(4)
def test_rows_of_a_sequence_that_is_too_short_to_split_never_meet_others():
    """Every context rank would send all of them, and the experts would count them twice."""
    twins = twins_of(experts(1)[0], layout={"context": 2})
    index, _ = sw.data_rank(twins.mesh)
    with pytest.raises(RankError, match="pad each sequence to 3 tokens for each context rank"):
        twins.step(text(2, 7 if index else 5))
    twins.check_parts([text(2, 6), text(1, 9)])


@on_ranks(2)
def test_ranks_that_run_different_layers_are_told():
    twins = twins_of(experts()[0])
    twins.model.config.num_hidden_layers = 1 + sw.data_rank(twins.mesh)[0]
    with pytest.raises(RankError, match="must run the same layers of experts"):
        twins.step(text(2))
