"""A model with parameters that are cut by hand, in every way that a tensor axis may cut them."""

import contextlib
from unittest import mock

import pytest
import torch
from models import Language, next_token, tokens
from reference import Twins

import shardweave as sw
from shardweave import api
from shardweave.runtime.fallback import Refusal
from shardweave.runtime.step import Step, _Attempt
from shardweave.state.cuts import Along, Cut


def cuts_among(ranks):
    """Uneven, fused, by columns, and one that leaves a rank nothing. The rest stay whole."""
    fused = Cut.of([(2, 3, 2), (1, 5, 1)], ranks)
    return {
        "embed.weight": Along(0, Cut.plain(37, ranks)),
        "layers.0.up.weight": Along(0, fused),
        "layers.0.up.bias": Along(0, fused),
        "layers.0.down.weight": Along(1, fused),
        "layers.1.up.weight": Along(1, Cut.plain(8, ranks)),
        "layers.1.down.weight": Along(0, Cut.of([(2, 2, 2)], ranks)),
        "layers.1.down.bias": Along(0, Cut.of([(1, 1, 8)], ranks)),
    }


def built(**options):
    torch.manual_seed(0)
    return Language(depth=2, **options)


def parallelized(model, mesh, loss_fn=next_token, **options):
    """No graph would fit those cuts, so the step runs eagerly."""
    with _cutting():
        return sw.parallelize(model, loss_fn, tokens(2), mesh, compile=False, **options)


def twins(tensor=2, replicate=1, mesh=None, **options):
    mesh = mesh or sw.init(tensor=tensor, replicate=replicate, device="cpu")
    with _cutting():
        return Twins("parallelize", built(), next_token, tokens(4), mesh, **options)


@contextlib.contextmanager
def _cutting():
    store = api.materialize

    def cut_and_store(sharding, weights):
        if (ranks := sharding.mesh.layout.tensor) > 1:
            sharding.cut_parameters(cuts_among(ranks))
        store(sharding, weights)

    with mock.patch.object(api, "materialize", cut_and_store), eagerly():
        yield


@contextlib.contextmanager
def eagerly():
    refused = _Attempt(refusal=Refusal("It is cut by hand."))
    with (
        mock.patch.object(Step, "_capture", return_value=refused),
        pytest.warns(sw.ShardweaveWarning, match="cut by hand"),
    ):
        yield
