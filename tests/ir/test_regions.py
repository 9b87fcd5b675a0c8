"""Cutting a graph into regions keeps its gradients, however its layers are wired."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import features, mean_square
from ranks import run
from reference import Twins
from torch import nn

import shardweave as sw


class Wired(nn.Module):
    """Each step applies any layer to any two earlier values, in one of several ways."""

    def __init__(self, wiring):
        super().__init__()
        self.wiring = wiring
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        values = [x]
        for layer, way, first, second in [(0, 0, 0, 0), (1, 0, 1, 1), *self.wiring]:
            a, b = values[first % len(values)], values[second % len(values)]
            y = self.layers[layer](a)
            if way == 1:
                y[:, :4] += b[:, 4:]
            elif way == 2:
                y = y.view(-1, 2, 4).transpose(1, 2).reshape(-1, 8) * b.detach()
            elif way == 3:
                y = y + b @ self.layers[3 - layer].weight
            values.append(y.tanh() + b)
        return sum(values)


def train_wired(wiring, stages, recompute):
    mesh = sw.init(pipeline=stages, device="cpu")
    options = {
        "microbatches": 2,
        "schedule": "interleaved",
        "recompute": recompute,
        "reshard_after_forward": True,
    }
    Twins("parallelize", Wired(wiring), mean_square, features(4), mesh, **options).check(
        rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("stages", [1, 2])
@settings(max_examples=12)
@given(
    wiring=st.lists(
        st.tuples(*[st.integers(0, 3)] * 2, *[st.integers(0, 9)] * 2), min_size=2, max_size=6
    ),
    recompute=st.sampled_from(["none", "cheap", "full"]),
)
def test_slicing_any_wiring_keeps_its_gradients(stages, wiring, recompute):
    run(2, train_wired, wiring=wiring, stages=stages, recompute=recompute)
