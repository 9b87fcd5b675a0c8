"""State that a step changes is read as it was, and written once."""

import pytest
import torch
from models import Stack, features, mean_square
from ranks import on_ranks
from reference import Twins


class Remembering(Stack):
    def __init__(self, update):
        super().__init__(2)
        self.update = update
        self.register_buffer("first", torch.tensor(1.0))
        self.register_buffer("second", torch.tensor(2.0))

    def forward(self, x):
        return self.update(self, x)


def swap(model, x):
    model.first, model.second = model.second, model.first
    return Stack.forward(model, x)


def shift(model, x):
    model.second, model.first = model.first, x.mean()
    return Stack.forward(model, x)


def use_the_old_value_last(model, x):
    old, model.first = model.first, x.mean()
    return Stack.forward(model, x) * old


@pytest.mark.parametrize("update", [swap, shift, use_the_old_value_last])
@on_ranks(1)
def test_a_rebound_buffer_keeps_its_old_value_for_later_readers(update):
    twins = Twins("parallelize", Remembering(update), mean_square, features(4))
    for seed in range(3):
        twins.check(features(4, seed))
        twins.check_state()
    assert twins.step.is_captured
