"""An adapter's scale moves to its narrow matrices, and gradients stay those of one process."""

import internals
import models
import pytest
import torch
from ranks import on_ranks
from reference import Twins, whole
from torch import nn

import shardweave as sw
from shardweave.ir import aten

WIDTH = 32


class Adapted(nn.Module):
    def __init__(self, rank, bias):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, rank, bias=False), nn.Linear(rank, WIDTH, bias=bias)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x)) * 1.7).tanh()


def stack(rank=4, bias=False):
    torch.manual_seed(0)
    return nn.Sequential(*(Adapted(rank, bias) for _ in range(4)))


def batch(length):
    return models.features(4 * length, width=WIDTH).view(4, length, WIDTH)


def scaled_copies(step):
    """How many whole gradients backward multiplies by the scale."""
    return sum(
        node.op is aten.mul.Tensor
        and node.task.kind != "F"
        and node.args[1] == 1.7
        and len(node.results()[0].meta.shape) == 3
        for node in internals.graph_of(step).nodes
    )


@pytest.mark.parametrize("pipeline", [1, 2])
@on_ranks(2)
def test_no_whole_gradient_is_scaled(pipeline):
    mesh = sw.init(pipeline=pipeline, device="cpu")
    twins = Twins("parallelize", stack(), models.mean_square, batch(5), mesh, microbatches=2)
    for length in (5, 3, 9):
        twins.check(batch(length))
        assert scaled_copies(twins.step) == 0


@pytest.mark.parametrize(("rank", "bias"), [(4, True), (WIDTH, False)])
@on_ranks(2)
def test_it_stays_if_a_bias_needs_it_or_the_weight_is_wide(rank, bias):
    twins = Twins("parallelize", stack(rank, bias), models.mean_square, batch(5))
    twins.check()
    assert scaled_copies(twins.step) == 4


@on_ranks(2)
def test_weights_that_autocast_has_cast():
    def loss_fn(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).float().square().mean()

    model, exact = stack(), stack()
    twins = Twins("parallelize", model, loss_fn, batch(16))
    twins.step(batch(16).chunk(2)[sw.data_rank(twins.mesh)[0]])
    loss_fn(twins.reference, batch(16)).backward()
    models.mean_square(exact, batch(16)).backward()

    def error(trained):
        pairs = zip(trained.parameters(), exact.parameters())
        errors = [whole(own.grad) - right.grad for own, right in pairs if right.requires_grad]
        return torch.cat([each.flatten() for each in errors]).norm()

    assert scaled_copies(twins.step) == 0
    assert error(model) <= 1.5 * error(twins.reference)
