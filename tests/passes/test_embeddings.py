"""Large embeddings move the rows that a batch uses, and not the table."""

import math

import pytest
import ranks
import torch
from models import Language, next_token, tokens
from ranks import on_ranks, rank
from reference import Twins, close

import shardweave as sw
from shardweave.passes import embeddings

ROWS = embeddings.SMALLEST_TABLE_BYTES // 32 + 1


def exchanges(step):
    return [(each.part.kind, each.name) for each in step.plan.workload.structure.collectives]


# The strict device moves the whole table, whatever the layout.
@pytest.mark.exhaustive_unless(both_backends="gloo")
@pytest.mark.exhaustive_unless(layout=(2, 1, 2), tied=True)
@pytest.mark.usefixtures("both_backends")
@pytest.mark.parametrize("layout", [(1, 1, 3), (1, 2, 2), (2, 1, 2)], ids=str)
@pytest.mark.parametrize("tied", [True, False])
@on_ranks(lambda case: math.prod(case["layout"]))
def test_gradients_in_every_layout(layout, tied):
    mesh = sw.init(pipeline=layout[0], replicate=layout[1], device="cpu")
    model = Language(2, vocabulary=ROWS, tied=tied)
    model.embed.padding_idx = ROWS - 1
    batch = tokens(12, length=3, vocabulary=ROWS)
    batch[:5, 0], batch[5, 0] = 7, ROWS - 1
    twins = Twins("parallelize", model, next_token, batch, mesh, microbatches=2, schedule="1f1b")
    expected = [("F", "rows of embed.weight"), ("W", "row gradients of embed.weight")]
    # Routing would stop a GPU's host.
    assert exchanges(twins.step) == (expected if ranks.backend == "gloo" else [])
    twins.check()


class LookingTwice(Language):
    """The second lookup is in the middle of a segment, and its indices come from activations."""

    def forward(self, ids):
        hidden = self.layers[0](self.embed(ids))
        hidden = hidden + self.embed.weight.new_ones(()) * self.embed(hidden.argmax(-1))
        return self.head(self.layers[1](hidden))


@pytest.mark.parametrize("recompute", ["none", "full"])
@on_ranks(2)
def test_lookups_in_the_middle_of_a_task(recompute):
    model, batch = LookingTwice(2, vocabulary=ROWS, tied=False), tokens(4, 0, 3, ROWS)
    twins = Twins("parallelize", model, next_token, batch, recompute=recompute)
    assert [kind for kind, _ in exchanges(twins.step)] == list("FFWW")
    twins.check()
    close(twins.step.evaluate(batch), next_token(twins.reference, batch).detach())


@on_ranks(2)
def test_a_rank_with_fewer_micro_batches_still_serves_its_rows():
    def total_loss(model, batch):
        return next_token(model, batch) * len(batch), len(batch)

    batch = tokens(6, 0, 3, ROWS)
    twins = Twins("parallelize", Language(1, vocabulary=ROWS), total_loss, batch)
    loss = twins.step(microbatches=[batch[4:]] if rank() else [batch[:2], batch[2:4]])
    # The reference divides last, as the step does: a sum over so many words rounds visibly.
    total, count = total_loss(twins.reference, batch)
    total.backward()
    for parameter in twins.reference.parameters():
        parameter.grad /= count
    assert exchanges(twins.step)
    close(loss, total.detach() / count)
    twins.check_gradients()


@on_ranks(2)
def test_a_gradient_that_is_scaled_by_frequency_is_reduced_as_any_other():
    model = Language(1, vocabulary=ROWS, tied=False)
    model.embed.scale_grad_by_freq = True
    batch = torch.tensor([[1, 1, 2], [1, 3, 2], [ROWS - 1] * 3, [5, 6, 5]])
    twins = Twins("parallelize", model, next_token, batch)
    assert exchanges(twins.step) == [("F", "rows of embed.weight")]
    twins.check()
