"""Sizes of axes are fitted to the ranks that there are."""

import pytest

from shardweave.errors import UsageError
from shardweave.mesh.startup import fit_layout
from shardweave.plan.layout import Layout


def test_ranks_that_are_left_over_shard():
    assert fit_layout(Layout(shard=-1, tensor=2), 8) == Layout(shard=4, tensor=2)


@pytest.mark.parametrize(
    ("tensor", "advice"), [(3, "Start a multiple of 3"), (0, "at least 1"), ("2", "whole number")]
)
def test_a_size_that_cannot_work_is_refused(tensor, advice):
    with pytest.raises(UsageError, match=advice):
        fit_layout(Layout(shard=-1, tensor=tensor), 8)
