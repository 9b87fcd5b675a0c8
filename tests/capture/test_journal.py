"""The journal finds what a trace has changed in the user's state, and puts it back."""

import tracemalloc
from collections import deque

import pytest
from models import Stack, features, mean_square
from ranks import on_ranks
from reference import stepper

import shardweave as sw
from shardweave.capture.journal import Journal
from shardweave.capture.objects import Kind


@pytest.mark.parametrize(("kind", "length"), [(list, 3), (list, 1000), (deque, 3)])
@on_ranks(1)
def test_a_tensor_stashed_over_a_number_in_a_list_never_shows_the_old_value(kind, length):
    log = kind([0.5] * length)

    def loss_fn(model, x):
        loss = mean_square(model, x)
        log[-1] = loss.detach()
        return loss

    step = stepper("parallelize", Stack(1), loss_fn, features(2), sw.init(device="cpu"))
    assert list(log) == [0.5] * length
    for seed in range(3):
        step(features(2, seed))
        with pytest.raises(
            sw.ShardweaveError, match=rf"`\[{length - 1}\]`.* Return it in a Result"
        ):
            float(log[-1])
        assert list(log)[:-1] == [0.5] * (length - 1)
    assert step.is_captured


def test_each_replaced_item_of_a_list_is_reported_once_and_put_back():
    original = [*range(1000), {"not": "a plain value"}]
    items, journal = list(original), Journal()
    journal.note("items", items, Kind.COLLECTION, list(enumerate(items)))
    items[7] = items[1000] = "new"

    changed = journal.changed_places(except_in=[])
    assert sorted(place.name for place in changed) == ["[1000]", "[7]"]
    assert {place.name: place.value for place in changed} == {"[7]": 7, "[1000]": original[1000]}
    assert journal.changed_places(except_in=[items]) == []
    journal.undo()
    assert items == original


def test_a_list_of_numbers_costs_the_journal_a_few_pointers_per_item():
    items, journal = [0.5] * 20_000, Journal()
    children = list(enumerate(items))
    tracemalloc.start()
    try:
        journal.note("items", items, Kind.COLLECTION, children)
        assert journal.changed_places(except_in=[]) == []
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 64 * len(items)  # A `Place` with its two closures takes several hundred bytes.
