"""How many tokens a chunk has."""

import pytest

from shardweave.plan.chunks import HOST_LIMITS, tokens_per_chunk


@pytest.mark.parametrize(
    ("tokens", "width", "budget", "expected"),
    [
        (2048, 64, None, 256),  # An eighth.
        (512, 576, None, 256),  # A wide head is not read eight times for so few.
        (65536, 64, None, 512),
        (2048, 64, 1_600_000, 100),
        (2048, 64, 1, 8),
    ],
)
def test_it_follows_from_sizes(tokens, width, budget, expected):
    assert tokens_per_chunk(tokens, width, 1000, HOST_LIMITS, budget) == expected
