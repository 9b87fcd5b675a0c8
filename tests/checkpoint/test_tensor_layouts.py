"""Weights and optimizer state move between layouts that cut them differently, or not at all."""

import copy

import cutting
import models
import pytest
import torch
import torch.distributed.checkpoint as dcp
from ranks import on_ranks, rank
from reference import close, own_slice, stepper, whole
from safetensors.torch import save_file

import shardweave as sw
from shardweave.checkpoint.files import Checkpoint

EXACTLY = {"rtol": 0, "atol": 0}


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


def state_of(optimizer):
    states = (optimizer.state[each] for each in optimizer.param_groups[0]["params"])
    plain = torch.Tensor.as_subclass
    return [{k: plain(whole(v), torch.Tensor).clone() for k, v in s.items()} for s in states]


def trained(tensor, make_optimizer=adamw):
    twins = cutting.twins(tensor)
    optimizer = make_optimizer(twins.model.parameters())
    twins.check()
    optimizer.step()
    return twins.model, optimizer


@pytest.mark.exhaustive_unless(make_optimizer=adamw)
@pytest.mark.parametrize("make_optimizer", [adamw, torch.optim.Adafactor])
@on_ranks(4)
def test_a_checkpoint_passes_through_every_layout(tmp_path, make_optimizer):
    model, optimizer = trained(2, make_optimizer)
    weights, moments = sw.full_state_dict(model), state_of(optimizer)
    for tensor in (4, 1, 2):
        sw.save(tmp_path, model, optimizer)
        saved = Checkpoint(tmp_path)
        entry = saved.tensors["model/layers.0.up.weight"]
        assert sum(torch.Size(chunk["sizes"]).numel() for chunk in entry["chunks"]) == 17 * 8
        for name in saved.model_keys():  # As an export reads them.
            close(saved.read_unsharded(f"model/{name}"), weights[name], **EXACTLY)
        model = cutting.twins(tensor).model
        optimizer = make_optimizer(model.parameters())
        sw.load(tmp_path, model, optimizer)
        close(sw.full_state_dict(model), weights, **EXACTLY)
        close(state_of(optimizer), moments, **EXACTLY)


@on_ranks(4)
def test_torchs_own_checkpoints(tmp_path):
    model, _ = trained(2)
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    for other in (cutting.built(), cutting.twins(4).model):
        dcp.load(other.state_dict(), checkpoint_id=tmp_path)
        close(sw.full_state_dict(other), sw.full_state_dict(model), **EXACTLY)


@on_ranks(4)
def test_each_rank_reads_its_stretches_of_a_weight_file(tmp_path):
    expected = cutting.built(tied=False).state_dict()
    if rank() == 0:
        save_file(expected, tmp_path / "model.safetensors")
    mesh = sw.init(tensor=2, device="cpu")
    torch.distributed.barrier()
    with torch.device("meta"):
        model = cutting.built(tied=False)
    cutting.parallelized(model, mesh, weights=tmp_path / "model.safetensors")
    close(sw.full_state_dict(model), dict(expected), **EXACTLY)


@pytest.mark.exhaustive
@on_ranks(4)
def test_a_checkpoint_passes_through_context_and_expert_layouts(tmp_path):
    """Each loads what the one before has saved, and trains on as one process does."""
    reference, loss_fn, batch_of = models.experts(1)
    plain, batch = adamw(reference.parameters()), batch_of(4)
    layouts = [{"context": 2, "expert": 2}, {"expert": 4}, {"context": 2, "tensor": 2}, {}]
    for number, layout in enumerate(layouts):
        model = models.experts(1)[0] if number else copy.deepcopy(reference)
        mesh = sw.init(device="cpu", **layout)
        step = stepper("parallelize", model, loss_fn, own_slice(batch, mesh), mesh)
        optimizer = adamw(model.parameters())
        if number:
            sw.load(tmp_path, model, optimizer)
        reference.zero_grad()
        (expected := loss_fn(reference, batch)).backward()
        close(step(own_slice(batch, mesh)), expected.detach())
        optimizer.step()
        plain.step()
        sw.save(tmp_path, model, optimizer)
    close(state_of(optimizer), state_of(plain))
