"""Tensor parallelism gives the result of one process, with whatever it is combined."""

import copy
import math
from collections import Counter

import losses
import models
import pytest
import torch
from models import Language, decoder, gpt2, next_token, tokens
from ranks import errors_of, on_ranks, rank
from reference import Twins, close, sgd, share_of_arithmetic, whole
from torch import nn

import shardweave as sw
from shardweave.errors import RankError, ShardweaveWarning
from shardweave.plan.schedules.catalog import NAMES


def twins_of(family, rows=4, layout=None, **options):
    model, loss_fn, batch_of = family()
    mesh = sw.init(device="cpu", **layout or {"tensor": -1, "shard": 1})
    return Twins("parallelize", model, loss_fn, batch_of(rows), mesh, **options)


def cuts_of(twins):
    return twins.step.plan.workload.notes["tensor split"]


def collectives_in(twins, segment):
    structure = twins.step.plan.workload.structure
    own = [
        each
        for each in structure.collectives
        if structure.segments[each.part.segment] == segment and not each.is_replay
    ]
    return Counter((each.part.kind, each.name.split()[0]) for each in own)


def multi_query():
    return decoder(2, num_key_value_heads=1)


def odd_heads():
    return decoder(2, hidden_size=36, num_attention_heads=9, num_key_value_heads=3)


TRANSFORMERS = [decoder, gpt2, models.encoder, models.encoder_decoder, multi_query, odd_heads]


@pytest.mark.exhaustive_unless(both_backends="gloo", family=[models.encoder_decoder, odd_heads])
@pytest.mark.exhaustive_unless(both_backends="strict", family=gpt2)
@pytest.mark.usefixtures("both_backends")
@pytest.mark.parametrize("family", TRANSFORMERS)
@on_ranks(2)
def test_each_of_two_ranks_does_about_half(family):
    twins = twins_of(family)
    twins.train(sgd, steps=2)
    assert 0.4 < share_of_arithmetic(twins) <= 0.6


@pytest.mark.exhaustive_unless(both_backends="strict", family=decoder)
@pytest.mark.usefixtures("both_backends")
@pytest.mark.parametrize("family", [decoder, multi_query, models.vision, models.plain])
@on_ranks(4)
def test_four_ranks(family):
    """That is more than the decoder's heads of keys, and divides neither two rows nor six tokens."""
    twins_of(family, rows=2).check()


@on_ranks(2)
def test_experts_are_split_by_their_hidden_units():
    twins = twins_of(models.experts)
    twins.check()
    cuts = cuts_of(twins)
    assert cuts["model.layers.*.mlp.experts.gate_up_proj"] == "on dimension 1, as 2 fused weights"
    assert share_of_arithmetic(twins) <= 0.6
    # No product runs whole. Only the router's choice of experts does.
    expected = {"model.layers.*.mlp.gate": "topk needs all of a split axis, which is gathered"}
    if models.IS_TRANSFORMERS_5_17:  # It makes rotary angles by a product.
        expected["model.rotary_emb"] = "no operand of bmm is split"
    assert twins.step.plan.workload.notes["runs whole"] == expected


@on_ranks(2)
def test_a_block_has_the_collectives_of_sequence_parallelism_and_no_more():
    twins = twins_of(gpt2)
    kinds = [(task, verb) for task in "FB" for verb in ("all-gather", "reduce-scatter")]
    assert collectives_in(twins, "transformer.h.1") == dict.fromkeys(kinds, 2)
    cuts = cuts_of(twins)
    assert cuts["transformer.h.*.attn.c_attn.weight"] == "on dimension 1, as 3 fused weights"
    assert cuts["transformer.wte.weight"] == cuts["transformer.h.*.mlp.c_proj.weight"]
    assert "transformer.h.*.mlp.c_proj.bias" not in cuts  # It is added after the sum.
    assert twins.model.lm_head.weight.to_local().shape == (19 - rank(), 16)


@on_ranks(2)
def test_in_bf16_a_norm_does_not_widen_what_is_summed():
    twins = twins_of(decoder, precision=sw.Precision(torch.bfloat16))
    costs = twins.step.plan.workload.costs["none"]
    sent = {cost.payload_bytes for part, cost in costs.items() if part.segment == 2}
    assert sent == {0, twins.batch["input_ids"].numel() * 16 * 2}


@pytest.mark.exhaustive_unless(loss_fn=[losses.smoothed, losses.with_accuracy, losses.preferences])
@pytest.mark.parametrize("loss_fn", losses.LOSSES, ids=lambda each: each.__name__)
@on_ranks(2)
def test_no_loss_gathers_the_logits(loss_fn):
    mesh, batch = sw.init(tensor=2, device="cpu"), losses.scored(4)
    twins = Twins("parallelize", losses.Pair(), loss_fn, batch, mesh)
    twins.loss_fn = losses.as_scalar(loss_fn)
    twins.check()
    costs = twins.step.plan.workload.costs["none"].values()
    hidden_bytes = batch["ids"].numel() * 8 * 4  # An all-reduce sends them twice.
    assert 0 < max(cost.payload_bytes for cost in costs) <= 2 * hidden_bytes


def with_a_label_beyond_the_vocabulary():
    twins = twins_of(models.plain)
    twins.batch[:, -1] = models.VOCABULARY
    twins.step(twins.batch)


def test_a_label_that_no_rank_has_is_an_error():
    for error in errors_of(2, with_a_label_beyond_the_vocabulary):
        assert "out of bounds" in error


LAYOUTS = [
    {"shard": 2},
    {"replicate": 2, "shard": 1},
    *({"pipeline": 2, "schedule": name} for name in NAMES),
    {"pipeline": 2, "shard": 2, "schedule": "zbv"},
]


@pytest.mark.exhaustive_unless(both_backends="strict", layout={"pipeline": 2, "schedule": "zbv"})
@pytest.mark.usefixtures("both_backends")
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@on_ranks(lambda case: 2 * math.prod(n for n in case["layout"].values() if isinstance(n, int)))
def test_with_other_axes_recomputation_and_clipping(layout):
    sizes = {axis: size for axis, size in layout.items() if axis != "schedule"}
    options = {"schedule": layout.get("schedule", "auto"), "microbatches": 4, "recompute": "full"}
    twins = twins_of(lambda: decoder(4), 8, {"tensor": 2, **sizes}, **options)
    twins.check()
    expected = nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.1)
    close(sw.clip_grad_norm_(twins.model, 0.1), expected)
    twins.check_gradients()


@pytest.mark.exhaustive_unless(compile=False)
@pytest.mark.parametrize("compile", [False, True])
@on_ranks(2)
def test_lengths_that_vary(compile):
    def batch(rows, length):
        ids = tokens(rows, length, length)
        return {"input_ids": ids, "labels": ids}

    twins = twins_of(lambda: decoder(1), compile=compile)
    for length in (6, 9, 12, 7, 2):
        twins.check(batch(4, length))
    twins.check_parts([batch(1, 5), batch(3, 8), batch(2, 3)])
    close(twins.step.evaluate(twins.batch), twins.loss_fn(twins.reference, twins.batch).detach())


@on_ranks(2)
def test_adapters_follow_their_layers():
    from peft import LoraConfig, get_peft_model

    def adapted():
        model, loss_fn, batch_of = decoder(2, hidden_size=64, intermediate_size=96)
        config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return get_peft_model(model, config), loss_fn, batch_of

    twins = twins_of(adapted)
    twins.check()
    cuts = {name.partition("mlp.")[2]: how for name, how in cuts_of(twins).items()}
    assert cuts["up_proj.lora_B.default.weight"] == "on dimension 0"
    assert cuts["down_proj.lora_A.default.weight"] == "on dimension 1"
    assert "up_proj.lora_A.default.weight" not in cuts
    assert share_of_arithmetic(twins) < 0.55


@on_ranks(2)
def test_bf16_is_as_near_to_fp32_as_one_process_in_bf16():
    twins = twins_of(decoder, precision=sw.Precision(param=torch.bfloat16))
    half = copy.deepcopy(twins.reference).bfloat16()
    for model in (twins.reference, half):
        twins.loss_fn(model, twins.batch).backward()
    twins.step(twins.batch)

    def error(model):
        pairs = zip(model.parameters(), twins.reference.parameters())
        return torch.cat([(whole(own.grad) - exact.grad).flatten() for own, exact in pairs]).norm()

    assert 0 < error(twins.model) < 1.5 * error(half)


@on_ranks(2)
def test_dropout_draws_one_mask_for_all_ranks():
    """The gradient is that of the loss that was returned only if the ranks' masks fit together."""
    model, loss_fn, batch_of = gpt2(dropout=0.3, depth=1)
    mesh, batch = sw.init(tensor=2, device="cpu"), batch_of(4)
    step = sw.parallelize(model.double(), loss_fn, batch, mesh, compile=False)

    def loss(seed):
        torch.manual_seed(seed + 100 * rank())
        return step(batch).item()

    before = loss(1)
    gradients = [parameter.grad.clone() for parameter in model.parameters()]
    slope = sum(whole(each).square().sum().item() for each in gradients)
    assert loss(1) == before != loss(2)
    with torch.no_grad():
        for parameter, gradient in zip(model.parameters(), gradients):
            parameter.add_(gradient, alpha=1e-3)
    assert (loss(1) - before) / 1e-3 == pytest.approx(slope, rel=0.02)


class Mixer(Language):
    """It has an operator without a rule in the middle of what is split, and edits in place."""

    def forward(self, ids):
        block, x = self.layers[0], self.embed(ids)
        hidden = block.up(x)
        hidden[..., :3] *= 2
        hidden = hidden.unfold(-1, 2, 1).mean(-1).cummax(-1).values
        strided = hidden.as_strided(hidden.shape, (1, 2, 3))
        return self.head(x + block.down(nn.functional.pad(hidden + strided, (0, 1))))


@on_ranks(2)
def test_what_has_no_rule_runs_whole():
    mesh = sw.init(tensor=2, device="cpu")
    twins = Twins("parallelize", Mixer(1), next_token, tokens(4), mesh)
    twins.check()
    assert "layers.0.up.weight" in cuts_of(twins)


@on_ranks(2)
def test_the_plan_merges_only_names_that_are_cut_alike():
    def block():
        return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))

    ends = nn.Embedding(models.VOCABULARY, 8), nn.Linear(8, models.VOCABULARY)
    model = nn.Sequential(ends[0], block(), block(), nn.LayerNorm(8), ends[1])
    mesh = sw.init(tensor=2, device="cpu")
    cuts = cuts_of(Twins("parallelize", model, next_token, tokens(4), mesh))
    assert (cuts["*.0.weight"], cuts["*.2.weight"]) == ("on dimension 0", "on dimension 1")
    assert "4.weight" in cuts and not {"*.weight", "3.weight", "*.2.bias"} & set(cuts)


@on_ranks(2)
def test_the_plan_says_what_is_gathered_and_what_is_split_by_tokens():
    def with_top_two(model, batch):
        output = model(**batch)
        return output.loss + output.logits.topk(2).values.mean() + output.logits.max(-1)[0].mean()

    model, _, batch_of = decoder(2, hidden_size=24, num_attention_heads=3, num_key_value_heads=3)
    twins = Twins("parallelize", model, with_top_two, batch_of(4), sw.init(tensor=2, device="cpu"))
    twins.check()
    assert cuts_of(twins)["model.layers.*.self_attn.q_proj"].startswith("by tokens")
    assert "(root): topk needs all of a split axis" in twins.step.plan.summary()["runs whole"]


@on_ranks(2)
def test_it_warns_if_little_is_split():
    with pytest.warns(ShardweaveWarning, match=r"still does 100%.*no rule for convolution"):
        twins = twins_of(models.convolutional)
    twins.check()


@on_ranks(2)
def test_outputs_are_whole():
    twins = twins_of(decoder)
    logits = twins.step.predict(lambda model, batch: model(**batch).logits, twins.batch)
    close(logits, twins.reference(**twins.batch).logits.detach())


@on_ranks(2)
def test_ranks_that_read_different_batches_are_told():
    twins = twins_of(models.plain)
    with pytest.raises(RankError, match=r"Rank 1 got another batch .* tensor group"):
        twins.step(tokens(4, seed=rank()))


class Sometimes(Language):
    def forward(self, ids):
        x = self.layers[0](self.embed(ids))
        return self.head(self.layers[1](x) if ids.shape[1] > 4 else x)


@pytest.mark.exhaustive
@on_ranks(4)
def test_data_ranks_may_take_different_paths():
    mesh, parts = sw.init(tensor=2, device="cpu"), [tokens(2, 0, 4), tokens(2, 1, 8)]
    model = Sometimes(2)
    twins = Twins("parallelize", model, next_token, tokens(4), mesh)
    twins.model = copy.deepcopy(twins.reference)
    example = parts[sw.data_rank(mesh)[0]]
    twins.step = sw.parallelize(twins.model, next_token, example, mesh, compile=False)
    twins.check_parts(parts)
    assert "layers.*.up.weight" in cuts_of(twins)
