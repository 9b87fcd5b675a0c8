"""What planned steps on a tensor axis leave in the parameters, and what a user can do with those."""

import models
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, rank
from reference import Twins, close, own_slice, sgd

import shardweave as sw
from shardweave.state.tensors.dealt import cut_of

EXACTLY = {"rtol": 0, "atol": 0}


def gpt2(mesh, dropout=0.0, wrapped=lambda model: model):
    torch.manual_seed(0)
    model, loss_fn, batch_of = models.gpt2(dropout, depth=1)
    twins = Twins("parallelize", wrapped(model), loss_fn, batch_of(4), mesh)
    assert twins.step.is_captured
    return twins


def trained(twins, optimizer, steps):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(twins.step(own_slice(twins.batch, twins.mesh)))
        sw.clip_grad_norm_(twins.model, 1.0)
        optimizer.step()
    return losses


@pytest.mark.exhaustive_unless(layout={"tensor": 2})
@pytest.mark.parametrize(
    "layout", [{"tensor": 2}, {"tensor": 2, "replicate": 2}, {"tensor": 2, "pipeline": 2}], ids=str
)
@on_ranks(4)
def test_resuming_with_dropout_is_exact_though_ranks_are_seeded_apart(
    strict_backend, layout, tmp_path
):
    twins = gpt2(sw.init(device="cpu", **layout), dropout=0.3)
    optimizer = torch.optim.AdamW(twins.model.parameters(), lr=0.01)
    torch.manual_seed(rank())
    trained(twins, optimizer, 1)
    sw.save(tmp_path, twins.model, optimizer)
    expected, weights = trained(twins, optimizer, 2), sw.full_state_dict(twins.model)
    sw.load(tmp_path, twins.model, optimizer)
    close(trained(twins, optimizer, 2), expected, **EXACTLY)
    close(sw.full_state_dict(twins.model), weights, **EXACTLY)
    copies = [None] * 4
    dist.all_gather_object(copies, {name: each.tolist() for name, each in weights.items()})
    assert all(each == copies[0] for each in copies)


@on_ranks(2)
def test_a_fused_model_generates_and_loads_into_one_process(tmp_path):
    twins = gpt2(sw.init(tensor=2, device="cpu"))
    fused = cut_of(twins.model.transformer.h[0].attn.c_attn.weight)
    assert len(fused.cut.extents(rank())) == 3
    twins.train(sgd, steps=2)
    prompt = models.tokens(2, length=3)
    ours, expected = (each.generate(prompt, max_new_tokens=3) for each in twins.both())
    assert torch.equal(ours, expected)
    twins.check()
    sw.save(tmp_path, twins.model)
    plain = models.gpt2(depth=1)[0]
    sw.load(tmp_path, plain)
    close(dict(plain.state_dict()), sw.full_state_dict(twins.model), **EXACTLY)


@pytest.mark.exhaustive
@on_ranks(4)
def test_lora_adapters_train_and_merge():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        r=2, target_modules=["c_attn", "c_proj"], fan_in_fan_out=True, init_lora_weights=False
    )
    twins = gpt2(sw.init(tensor=2, device="cpu"), wrapped=lambda m: get_peft_model(m, config))
    twins.train(sgd, steps=2)
    ours, expected = (model.merge_and_unload() for model in twins.both())
    close(sw.full_state_dict(ours), dict(expected.state_dict()))


@pytest.mark.exhaustive
@on_ranks(2)
def test_steps_go_on_after_the_vocabulary_grows():
    twins = gpt2(sw.init(tensor=2, device="cpu"))
    twins.train(sgd, steps=1)
    for model in twins.both():
        torch.manual_seed(1)
        model.resize_token_embeddings(41, mean_resizing=False)
    twins.train(sgd, steps=2)
    assert twins.step.is_captured
