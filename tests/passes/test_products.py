"""Other kernels for products give the one-process result, whichever processor runs the tests."""

import contextlib
from collections import Counter

import internals
import models
import pytest
import torch
from ranks import on_ranks
from reference import Twins, close
from torch import nn

from shardweave.devices import cpu
from shardweave.passes import products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@contextlib.contextmanager
def preferring_onednn():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "_is_amd_with_avx512", lambda: True)
        patch.setattr(products, "_SMALLEST", 1)
        yield


def count_products(step):
    names = (str(node.op).removesuffix(".default") for node in internals.graph_of(step).nodes)
    return Counter(name for name in names if name.endswith("mm"))


@pytest.mark.parametrize("compile", [False, True])
@on_ranks(2)
def test_gradients_at_several_sizes(compile):
    with preferring_onednn():
        model, batch = models.Stack(2), models.features(4)
        twins = Twins("parallelize", model, models.mean_square, batch, compile=compile)
        for rows in (4, 6, 10):
            twins.check(models.features(rows))
    # Each of four linear layers: its output and its input's gradient. A weight's gradient is no node.
    assert count_products(twins.step) == {"shardweave.addmm": 4, "shardweave.mm": 4}
    assert bool(internals.compilations(twins.step)) == compile


@on_ranks(2)
def test_torchs_own_switch_turns_it_off():
    with preferring_onednn(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.mkldnn, "enabled", False)
        twins = Twins("parallelize", models.Stack(2), models.mean_square, models.features(4))
    assert count_products(twins.step) == {"aten.addmm": 4, "aten.mm": 4}


@pytest.mark.parametrize("compile", [False, True])
@on_ranks(2)
def test_narrow_products_are_transposed(compile):
    def narrowed():
        return nn.Sequential(
            nn.Linear(128, 4, bias=False), nn.Linear(4, 128, bias=False), nn.Tanh()
        )

    torch.manual_seed(0)
    model, batch = nn.Sequential(narrowed(), narrowed()), models.features(512, width=128)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "_is_amd_with_avx512", lambda: True)
        twins = Twins(
            "parallelize", model, models.mean_square, batch, microbatches=2, compile=compile
        )
        twins.check()
    # In each block, the narrow activation and its gradient.
    assert count_products(twins.step)["shardweave.narrow_mm"] == 4


def layouts(rows, columns):
    wide = models.features(rows, width=2 * columns + 1)
    return [
        wide[:, :columns].contiguous(),
        wide[:, :columns].t().contiguous().t(),
        wide[:, 1::2],
        wide[:, 1 : columns + 1],
        wide[:1, :columns].expand(rows, columns),
    ]


@pytest.mark.parametrize(("rows", "inner", "columns"), [(5, 7, 3), (1, 7, 3), (5, 1, 3), (5, 7, 1)])
def test_any_strides(rows, inner, columns):
    bias = models.features(columns)[:, 0]
    for left in layouts(rows, inner):
        for right in layouts(inner, columns):
            close(torch.ops.shardweave.mm(left, right), left @ right)
            close(torch.ops.shardweave.narrow_mm(left, right), left @ right)
            close(torch.ops.shardweave.addmm(bias, left, right), left @ right + bias)
