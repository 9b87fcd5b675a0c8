"""Checkpoints: any layout into any other, and never a damaged one."""

import json
import os
import resource
import signal
from pathlib import Path

import models
import numpy as np
import pytest
import torch
from models import Language, Stack, features, mean_square, next_token, tokens
from ranks import on_ranks, rank, run, run_fresh
from reference import MODES, Twins, close, own_slice, stepper, whole
from safetensors.torch import load_file

import shardweave as sw
from shardweave.checkpoint.exporting import export

both_backends = pytest.mark.usefixtures("both_backends")
RELEASED = Path(__file__).parents[1] / "data" / "checkpoint-format-1"


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


def state_of(model, optimizer):
    named = model.named_parameters(remove_duplicate=False)
    moments = {
        f"{name}/{key}": whole(value)
        for name, p in named
        for key, value in optimizer.state.get(p, {}).items()
    }
    return {key: value.tolist() for key, value in {**sw.full_state_dict(model), **moments}.items()}


def in_layout(path, mode, pipeline=1, replicate=1, saving=False):
    torch.manual_seed(saving)
    model = Language(2, vocabulary=13)
    if mode != "plain":
        mesh = sw.init(pipeline=pipeline, replicate=replicate, device="cpu")
        options = (
            {"schedule": "1f1b"}
            if pipeline > 1
            else {"wrap": sw.wrap.policy().on_largest_dim() if replicate > 1 else "auto"}
        )
        step = stepper(mode, model, next_token, tokens(2, vocabulary=13), mesh, **options)
    optimizer = adam(model.parameters())
    if saving:
        step(tokens(2, sw.data_rank(mesh)[0], vocabulary=13))
        optimizer.step()
        sw.save(path, model, optimizer, {"step": 1})
    else:
        assert sw.load(path, model, optimizer) == {"step": 1}
    state = state_of(model, optimizer)
    if mode != "plain":
        step(tokens(2, vocabulary=13))
        optimizer.step()
    return state


LAYOUTS = [
    (2, {"mode": "parallelize"}),
    (3, {"mode": "shard"}),
    (4, {"mode": "shard", "replicate": 2}),
    (4, {"mode": "parallelize", "pipeline": 2}),
    (1, {"mode": "plain"}),
]


def merged(size, **arguments):
    return {
        key: value for state in run(size, in_layout, **arguments) for key, value in state.items()
    }


@pytest.mark.exhaustive_unless(both_backends="gloo")
@pytest.mark.exhaustive_unless(layout=LAYOUTS[3][1])
@pytest.mark.parametrize(("size", "layout"), [LAYOUTS[0], *LAYOUTS[2:4]])
@both_backends
def test_any_layout_loads_into_any_other(size, layout, tmp_path):
    saved = merged(size, path=tmp_path, saving=True, **layout)
    assert "head.weight/exp_avg" in saved
    for other_size, other in LAYOUTS:
        assert merged(other_size, path=tmp_path, **other) == saved


def test_the_released_format_still_opens():
    state = in_layout(RELEASED, "plain")
    expected = load_file(RELEASED.with_suffix(".safetensors"))
    assert state == {key: value.tolist() for key, value in expected.items()}


# tests/gpu has `parallelize` on the strict device.
@pytest.mark.exhaustive_unless(both_backends="gloo")
@pytest.mark.exhaustive_unless(mode="shard")
@pytest.mark.parametrize("mode", MODES)
@both_backends
@on_ranks(2)
def test_resuming_with_dropout_is_bit_identical(mode, tmp_path):
    def losses(steps, seed, load=False):
        torch.manual_seed(seed)
        model, mesh, found = Language(2, vocabulary=13, dropout=0.3), sw.init(device="cpu"), []

        def loss_fn(model, batch):
            loss = next_token(model, batch)
            if mode == "shard":
                found.append(loss.item())
            return loss

        step = stepper(mode, model, loss_fn, tokens(2, vocabulary=13), mesh)
        optimizer = adam(model.parameters())
        if load:
            sw.load(tmp_path, model, optimizer)
        for _ in range(steps):
            if (loss := step(own_slice(torch.randint(13, (4, 6)), mesh))) is not None:
                found.append(loss.item())
            optimizer.step()
            optimizer.zero_grad()
        sw.save(tmp_path, model, optimizer)
        return found

    assert losses(10, 0) == losses(5, 0) + losses(5, 99, load=True)


@both_backends
@on_ranks(2)
def test_saved_state_returns_and_absent_state_stays_absent(tmp_path):
    def build():
        model = Stack(2)
        model.spare = torch.nn.Linear(2, 2)
        return Twins("shard", model, mean_square, features(4))

    twins = build()
    optimizer = twins.train(torch.optim.Adafactor, steps=2)
    twins.model.layers[0].requires_grad_(False)
    extra = {
        "rank": rank(),
        3: (b"x", {1.5}, float("inf")),
        "array": np.arange(2),
        "tensor": torch.ones(2).bfloat16(),
    }
    sw.save(tmp_path, twins.model, optimizer, extra)
    fresh = build()
    fresh.model.layers[0].requires_grad_(False)
    restored = torch.optim.Adafactor(fresh.model.parameters(), lr=1.0)
    assert repr(sw.load(tmp_path, fresh.model, restored)) == repr(extra)
    assert state_of(fresh.model, restored) == state_of(twins.model, optimizer)
    assert len(restored.state) == 12 and restored.param_groups[0]["lr"] == 0.01
    with pytest.raises(sw.ShardweaveError, match=r"Cannot save extra\['model'\]"):
        sw.save(tmp_path, twins.model, extra={"model": twins.reference})


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {"flip": flip, "truncate": lambda path: os.truncate(path, 10), "remove": Path.unlink}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["manifest.json", "rank-1.bin", "rank-0.json"])
@both_backends
@on_ranks(2)
def test_damage_is_named_on_every_rank_before_the_model_is_touched(damage, name, tmp_path):
    saved, twins = (Twins("shard", Stack(2), mean_square, features(4)) for _ in range(2))
    sw.save(tmp_path, saved.model)
    if rank() == 0:
        DAMAGE[damage](next(tmp_path.rglob(name)))
    torch.distributed.barrier()
    with pytest.raises(sw.ShardweaveError, match=name):
        sw.load(tmp_path, twins.model)
    twins.check_state()


def test_mismatches_and_foreign_folders_are_refused(tmp_path):
    model = Stack(2)
    sw.save(tmp_path / "a", model, adam(model.parameters()))
    for other, message in [
        (Stack(3), r"lacks layers\.2"),
        (Stack(1), r"has layers\.1"),
        (Stack(2, 4), r"norm\.weight is float32 \(8,\)"),
    ]:
        with pytest.raises(sw.ShardweaveError, match=message):
            sw.load(tmp_path / "a", other)
    with pytest.raises(sw.ShardweaveError, match="AdamW, not in one of SGD"):
        sw.load(tmp_path / "a", model, torch.optim.SGD(model.parameters()))
    with pytest.raises(sw.ShardweaveError, match=r"no checkpoint. Save to a new folder"):
        sw.save(tmp_path, model)
    manifest = tmp_path / "a" / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format": 2}))
    with pytest.raises(sw.ShardweaveError, match=r"format 2.*Upgrade"):
        sw.load(tmp_path / "a", model)


@both_backends
@on_ranks(2)
def test_asynchronous_save_holds_the_values_of_the_call_and_shares_its_failure(tmp_path):
    twins = Twins("parallelize", Stack(2, 64), mean_square, features(4, width=64))
    before = sw.full_state_dict(twins.model)
    saving = sw.save(tmp_path, twins.model, asynchronous=True)
    twins.train(lambda each: torch.optim.SGD(each, lr=0.1))
    saving.wait()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if rank() == 1:  # As good as a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(sw.ShardweaveError, match="rank 1 could not write"):
            sw.save(tmp_path, twins.model, asynchronous=True).wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    sw.load(tmp_path, twins.model)
    close(sw.full_state_dict(twins.model), before, rtol=0, atol=0)


def die_while_replacing(path, syncs):
    countdown = iter(range(syncs, -1, -1))
    os.fsync = lambda _: next(countdown) or os.kill(os.getpid(), signal.SIGKILL)
    sw.save(path, Stack(1), extra="new")


def test_a_save_killed_at_any_moment_leaves_a_complete_checkpoint(tmp_path):
    found = []
    for syncs in range(7):
        sw.save(tmp_path, Stack(1), extra="old")
        assert len(list(tmp_path.iterdir())) == 2  # What the last kill left behind is gone.
        assert run_fresh(1, die_while_replacing, path=tmp_path, syncs=syncs) == [None]
        found.append(sw.load(tmp_path, Stack(1)))
    assert found == ["old"] * 5 + ["new"] * 2


@both_backends
@on_ranks(3)
def test_export_opens_in_transformers(tmp_path):
    from transformers import AutoModelForCausalLM

    model, loss_fn, batch_of = models.decoder()
    twins = Twins("shard", model, loss_fn, batch_of(3))
    sw.save(tmp_path / "checkpoint", model)
    if rank() == 0:
        export(tmp_path / "checkpoint", tmp_path / "model", 8000)
        assert len(list(tmp_path.glob("model/*.safetensors"))) > 2
        close(
            AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict(),
            twins.reference.state_dict(),
            rtol=0,
            atol=0,
        )
