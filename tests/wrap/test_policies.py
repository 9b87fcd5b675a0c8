"""Which units each wrap policy makes, and that no policy changes what a model learns."""

import functools

import models
import pytest
from models import Block, Language, Stack, features, mean_square, next_token, tokens
from ranks import on_ranks
from reference import MODES, Twins, sgd
from torch import nn
from torch.distributed.fsdp import wrap as fsdp
from torch.distributed.tensor import DTensor, Shard

import shardweave as sw
from shardweave.wrap.units import assign


def units(model, policy):
    return [unit.name for unit in assign(model, policy)]


def xla_style(module, recurse, unwrapped_params):
    return recurse or isinstance(module, Block)


BLOCKS = ["layers.0", "layers.1", "(root)"]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("auto", ["layers.0", "layers.1", "embed", "head"]),
        (sw.wrap.by_class(Block), BLOCKS),
        (sw.wrap.by_class("Block"), BLOCKS),
        (sw.wrap.by_size(300), BLOCKS),
        (sw.wrap.by_name(["layers.*", ["embed", "head"]]), ["layers.0 + layers.1", "embed + head"]),
        (lambda module: isinstance(module, Block), BLOCKS),
        (xla_style, BLOCKS),
        (
            functools.partial(fsdp.transformer_auto_wrap_policy, transformer_layer_cls={Block}),
            BLOCKS,
        ),
        (functools.partial(fsdp.size_based_auto_wrap_policy, min_num_params=300), BLOCKS),
        (fsdp.ModuleWrapPolicy({Block}), BLOCKS),
        (fsdp.CustomPolicy(lambda module: isinstance(module, Block)), BLOCKS),
    ],
)
def test_policies(policy, expected):
    assert units(Language(2, tied=False), policy) == expected


def test_fsdp_protocol_counts_only_unclaimed_parameters():
    asked = []

    def policy(module, recurse, nonwrapped_numel):
        asked.append((type(module).__name__, recurse, nonwrapped_numel))
        return recurse or isinstance(module, nn.Linear)

    assign(Stack(1), policy)
    assert asked.index(("Block", True, 313)) < asked.index(("Block", False, 16))


def test_auto_finds_the_blocks_of_an_encoder_decoder():
    found = [name for name in units(models.encoder_decoder()[0], "auto") if "block" in name]
    assert found == [
        "encoder.block.0",
        "encoder.block.1",
        *(f"decoder.block.{n}" for n in range(3)),
    ]


def test_names_match_by_component_and_misspellings_get_suggestions():
    model = Stack(11)
    (unit,) = (
        unit for unit in assign(model, sw.wrap.by_name(["layers.1"])) if unit.name == "layers.1"
    )
    assert len(unit.parameters) == 6
    with pytest.raises(sw.ShardweaveError, match=r"Did you mean 'layers\.1'"):
        assign(model, sw.wrap.by_name(["layer.1"]))
    with pytest.raises(sw.ShardweaveError, match="Did you mean 'Block'"):
        assign(model, sw.wrap.by_class("Blok"))
    assert sw.wrap.table(model).splitlines()[1].split()[:3] == ["layers.0", "6", "313"]


POLICIES = {
    "none": sw.wrap.by_name([]),
    "every module": lambda module: True,
    "containers": sw.wrap.by_class(nn.ModuleList),
    "scattered": sw.wrap.by_name([["layers.0.up", "layers.2.norm"], ["head", "layers.1"]]),
    "largest": sw.wrap.policy().on_largest_dim(),
    "ignoring": sw.wrap.policy().ignoring(nn.LayerNorm, "layers.1"),
    "settings": sw.wrap.policy()
    .with_settings("layers.0", reshard_after_forward=False)
    .with_settings("layers.1", recompute=True),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", POLICIES)
@on_ranks(3)
def test_no_policy_changes_the_gradient(mode, name):
    model = Language()
    Twins(mode, model, next_token, tokens(6), wrap=POLICIES[name]).train(sgd, steps=2)
    weight = model.get_parameter("layers.1.down.weight")
    assert isinstance(weight, DTensor) != (name == "ignoring")
    assert name == "ignoring" or weight.placements == (Shard(name == "largest"),)


@on_ranks(2)
def test_a_unit_set_to_recompute_runs_twice():
    model, calls = Stack(2), []
    sw.shard(model, sw.init(device="cpu"), wrap=POLICIES["settings"])
    for index, block in enumerate(model.layers):
        block.norm.register_forward_hook(lambda *_, index=index: calls.append(index))
    mean_square(model, features(2)).backward()
    assert calls == [0, 1, 1]
