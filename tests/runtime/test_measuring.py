"""Timing regions before any step has run, under a GPU's rules."""

import pytest
import torch
from models import Language, features, mean_square, tokens
from ranks import on_ranks, run_fresh
from reference import Twins, stepper
from spying import record_calls
from torch import nn
from torch.nn import functional

import shardweave as sw
from shardweave import cache
from shardweave.runtime import measuring

pytestmark = pytest.mark.usefixtures("strict_backend")


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            heads = layer(x).view(1, 1, -1, 8)
            attend = torch.ops.aten._scaled_dot_product_efficient_attention
            x = attend(heads, heads, heads, None, True, 0.5)[0].view(-1, 8)
        return x


def plan_attention_with_dropout():
    """CUDA's backward reads the seed on the host, and one that its forward did not make is fatal."""
    seeds = []

    def forward(query, *_, **__):
        result = torch.zeros_like(query.transpose(1, 2)).transpose(1, 2)
        return result, query.new_zeros(1, 1, 32), torch.tensor(1234), torch.tensor(8)

    def backward(gradient, query, key, value, bias, out, sums, seed, *_, **__):
        seeds.append(int(seed))
        return *(torch.zeros_like(query) for _ in range(3)), None

    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
    library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
    stepper("parallelize", Attending(), mean_square, features(4), sw.init(device="cpu"))
    return set(seeds)


def test_attention_is_timed_with_a_seed_from_its_own_forward():
    assert run_fresh(1, plan_attention_with_dropout) == [(True, {1234})]


def labels_from_one(model, batch):
    return functional.cross_entropy(model(batch).flatten(0, 1), batch.flatten() - 1)


def indices_from_floats(model, batch):
    logits = model(batch)
    classes = (logits[..., 0].detach().abs() + 1).clamp(max=5).long() - 1
    return functional.cross_entropy(logits.flatten(0, 1), classes.flatten())


@pytest.mark.parametrize(
    ("loss_fn", "unmeasured"), [(labels_from_one, 0), (indices_from_floats, 1)]
)
@on_ranks(1)
def test_regions_are_timed_on_real_integers_or_not_at_all(loss_fn, unmeasured):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "read", lambda _: None)
        looks = record_calls(patch, measuring._Trials, "first_look")
        Twins("parallelize", Language(1), loss_fn, tokens(4)).check()
    skipped = {compiled.region.part.segment for (_, compiled), figures in looks if figures is None}
    assert len(looks) > 3 and len(skipped) == unmeasured


@on_ranks(1)
def test_timing_suppresses_no_error():
    batch = torch.zeros(3, 7, dtype=torch.long)
    with pytest.raises(IndexError, match="-1 is out of bounds"):
        Twins("parallelize", Language(1), labels_from_one, batch)
