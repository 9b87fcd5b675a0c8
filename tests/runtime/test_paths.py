"""Micro-batches that run different modules follow one plan."""

import models
import pytest
import torch
from internals import captures
from ranks import on_ranks, rank
from reference import Twins
from torch import nn

import shardweave as sw
from shardweave.errors import RankError
from shardweave.runtime.paths import places_in


class Captioner(models.Stack):
    def __init__(self):
        super().__init__(2)
        self.tower, self.sound = models.Stack(2), nn.Linear(8, 8)

    def forward(self, text, images=(), sound=None):
        for image in images:
            text = text + self.tower(image).mean(0)
        return super().forward(text if sound is None else text * self.sound(sound))


def loss_fn(model, batch):
    return model(**batch).square().mean()


def batch_of(seed, images=0, sound=False):
    batch = {"text": models.features(4, seed)}
    if images:
        batch["images"] = [models.features(4, seed + number + 1) for number in range(images)]
    return batch | ({"sound": models.features(4, seed + 9)} if sound else {})


@pytest.mark.exhaustive_unless(both_backends="strict")
@pytest.mark.exhaustive_unless(layout=(2, 2))
@pytest.mark.usefixtures("both_backends")
@pytest.mark.parametrize("layout", [(1, 2), (2, 1), (2, 2)], ids=str)
@on_ranks(lambda case: case["layout"][0] * case["layout"][1])
def test_some_batches_have_no_image(layout):
    mesh = sw.init(pipeline=layout[0], device="cpu")
    twins = Twins("parallelize", Captioner(), loss_fn, batch_of(0, images=1), mesh)
    twins.check_parts([batch_of(1, images=1), batch_of(2), batch_of(3, images=2), batch_of(4)])
    twins.check_parts([batch_of(5), batch_of(6)])  # The tower's gradients stay None.
    twins.check_parts([batch_of(7, sound=True), batch_of(8, images=1)])
    assert twins.step.is_captured


@on_ranks(2)
def test_batches_that_never_settle_are_captured_while_their_paths_differ():
    def scaled(model, batch):
        return loss_fn(model, batch) * batch["text"].max().item()

    twins = Twins("parallelize", Captioner(), scaled, batch_of(0))
    for seed in range(1, 4):
        twins.check_parts([batch_of(seed), batch_of(seed, images=1)])
    before = captures(twins.step)
    with pytest.warns(sw.ShardweaveWarning, match="keep changing"):
        twins.check_parts([batch_of(6), batch_of(7)])
        twins.check_parts([batch_of(6, images=1), batch_of(7, images=1)])
    assert not twins.step.is_captured and captures(twins.step) <= before + 1


@on_ranks(2)
def test_stages_that_take_different_paths_are_refused():
    skips = [False]

    def maybe_skipping(model, x):
        return models.mean_square(model.layers[0] if skips[0] else model, x)

    x = models.features(2)
    step = sw.parallelize(models.Stack(2), maybe_skipping, x, sw.init(pipeline=2), compile=False)
    skips[0] = bool(rank())
    with pytest.raises(RankError, match="Stages take different paths"):
        step(x)


class Unordered(models.Stack):
    """Each rank makes two values in another order, as it would in a loop over a set of strings."""

    def __init__(self, is_read_together):
        super().__init__(4)
        self.is_read_together = is_read_together
        self.register_buffer("near", torch.rand(8))
        self.register_buffer("far", torch.rand(8))

    def forward(self, x):
        kinds = ("near", "far") if rank() else ("far", "near")
        made = {kind: x * getattr(self, kind) for kind in kinds}
        for index, layer in enumerate(self.layers):
            if self.is_read_together:
                x = layer(x) + made["near"] - made["far"]
            else:
                x = layer(x) + made["far" if index % 2 else "near"]
        return x


@pytest.mark.parametrize("is_read_together", [False, True])
@on_ranks(2)
def test_stages_may_trace_independent_values_in_any_order(is_read_together):
    x = models.features(4)
    twins = Twins(
        "parallelize",
        Unordered(is_read_together),
        models.mean_square,
        x,
        sw.init(pipeline=2),
        microbatches=2,
    )
    twins.check()


@on_ranks(2)
def test_a_parameter_that_one_rank_has_frozen_is_refused():
    model, x = models.Stack(1), models.features(2)
    step = sw.parallelize(model, models.mean_square, x, sw.init(), compile=False)
    model.layers[0].up.bias.requires_grad_(bool(rank()))
    with pytest.raises(RankError, match=r"whether to train layers\.0\.up\.bias"):
        step(x)


def test_places_keep_the_order():
    assert places_in("abab", "bab") == [1, 2, 3]
    assert places_in("aba", "bab") is None
