"""Metrics, outputs and predictions are those of one process, in every layout."""

import contextlib
from dataclasses import dataclass

import models
import pytest
import torch
from internals import captures
from ranks import on_ranks, rank
from reference import close, own_slice
from torch.nn import functional

import shardweave as sw
from shardweave.capture import batches
from shardweave.errors import UsageError

LAYOUTS = {"sharded": (1, 2), "pipeline": (2, 1), "both": (2, 2)}


@dataclass
class Seen:
    embedded: torch.Tensor
    scale: torch.Tensor


def scored(model, ids):
    """Tokens from 30 up are not scored, so micro-batches differ in weight."""
    embedded = model.embed(ids[:, :-1])
    logits = model.head(models.Stack.forward(model, embedded))
    labels = ids[:, 1:].masked_fill(ids[:, 1:] >= 30, -100)
    total = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    count, guesses = (labels >= 0).sum(), logits.argmax(-1)
    metrics = {
        "mean loss": total / count,
        "odd": ((guesses % 2).sum(), guesses.numel()),
        "size": (embedded.square().sum(), len(ids)),
        "constant": 0.25,
    }
    seen = Seen(embedded, model.layers[0].norm.weight.expand(len(ids), -1))
    outputs = {"guesses": guesses, "rest": (seen, ids, None, "text")}
    return sw.Result(total, weight=count, metrics=metrics, outputs=outputs)


def scored_eagerly(model, ids):
    next(ONES)
    return scored(model, ids)


ONES = iter(lambda: 1, 0)


def check_result(step, loss, expected, mesh):
    close(loss, expected.loss.detach() / expected.weight)
    assert list(step.metrics) == list(expected.metrics)
    for name, value in expected.metrics.items():
        value = value[0] / value[1] if isinstance(value, tuple) else torch.as_tensor(value)
        close(step.metrics[name], value.detach(), name)
    wanted, (seen, ids, *plain) = own_slice(expected.outputs, mesh), step.outputs["rest"]
    close(step.outputs["guesses"], wanted["guesses"])
    close(vars(seen), vars(wanted["rest"][0]))
    close(ids, wanted["rest"][1])
    assert plain == [None, "text"] and not seen.embedded.requires_grad


@pytest.mark.exhaustive_unless(both_backends="strict", layout=["both", "eager"])
@pytest.mark.exhaustive_unless(both_backends="gloo", layout=["sharded", "pipeline"])
@pytest.mark.usefixtures("both_backends")
@pytest.mark.parametrize("layout", [*LAYOUTS, "eager"])
@on_ranks(lambda case: 4 if case["layout"] == "both" else 2)
def test_metrics_and_outputs(layout):
    mesh = sw.init(pipeline=LAYOUTS.get(layout, (1,))[0], device="cpu")
    model, reference = models.Language(2), models.Language(2)
    reference.load_state_dict(model.state_dict())
    is_eager = layout == "eager"
    loss_fn = scored_eagerly if is_eager else scored
    with contextlib.ExitStack() as stack:
        if is_eager:
            stack.enter_context(pytest.warns(sw.ShardweaveWarning, match="eagerly"))
        example = own_slice(models.tokens(10), mesh)
        step = sw.parallelize(model, loss_fn, example, mesh, microbatches=2, compile=False)
        assert step.is_captured != is_eager and step.metrics == {} and step.outputs is None
        for seed, run in enumerate([step, step.evaluate]):
            ids = models.tokens(10, seed)
            check_result(step, run(own_slice(ids, mesh)), scored(reference, ids), mesh)


@on_ranks(2)
def test_a_metric_that_only_some_micro_batches_have():
    def loss_fn(model, batch):
        metrics = {name: batch["x"].mean() for name in batch["names"]}
        return sw.Result(models.mean_square(model, batch["x"]), metrics=metrics)

    def batch_of(value, *names):
        return {"x": torch.full((2, 8), value), "names": names}

    step = sw.parallelize(models.Stack(1), loss_fn, batch_of(0.0), sw.init(), compile=False)
    step(microbatches=[batch_of(1.0 + rank(), "a"), batch_of(6.0, *["ab", "c"][rank()])])
    close(step.metrics, {"a": torch.tensor(3.0), "b": torch.tensor(6.0), "c": torch.tensor(6.0)})


@on_ranks(2)
def test_greedy_decoding_in_a_pipeline():
    model, loss_fn, batch_of = models.decoder(2, eos_token_id=None, tie_word_embeddings=False)
    ids = models.tokens(3, length=2)
    expected = model.eval().generate(ids, max_new_tokens=6, do_sample=False)
    mesh = sw.init(pipeline=2)
    step = sw.parallelize(model, loss_fn, batch_of(4), mesh, compile=False)
    for _ in range(6):
        following = step.predict(lambda m, ids: m(ids).logits[:, -1:].argmax(-1), ids)
        ids = torch.cat([ids, following], 1)
    assert torch.equal(ids, expected)
    assert captures(step) == 3  # For training, for the first length, and for all later ones.
    assert all(parameter.grad is None for parameter in model.parameters())
    with pytest.raises(UsageError, match="DynamicCache, which cannot leave a step"):
        step.predict(lambda m, ids: m(ids), ids)
    with pytest.raises(UsageError, match="takes a function"):
        step.predict(ids)


@on_ranks(1)
def test_a_list_with_an_entry_for_each_row_is_warned_of():
    batch = {"x": models.features(4), "lengths": [6, 6, 1, 1]}
    with pytest.warns(sw.ShardweaveWarning, match="goes whole to every micro-batch"):
        assert len(batches.split(batch, 2)) == 2


@on_ranks(2)
def test_outputs_that_do_not_fit_together_spoil_no_step():
    def loss_fn(model, ids):
        return sw.Result(models.next_token(model, ids), outputs=ids)

    model = models.Language(1)
    step = sw.parallelize(model, loss_fn, models.tokens(2), sw.init(), compile=False)
    step(microbatches=[models.tokens(2), models.tokens(2, length=4)])
    assert model.head.weight.grad is not None
    with pytest.raises(UsageError, match=r"rows of \[6\].*rows of \[4\].*Pad them"):
        _ = step.outputs


@pytest.mark.parametrize(
    ("metrics", "message"),
    [({"each": torch.ones(3)}, r"shape \(3,\) in the metric 'each'"), ([1.0], "must be a dict")],
)
@on_ranks(2)
def test_a_bad_metric_is_named(metrics, message):
    def loss_fn(model, x):
        return sw.Result(models.mean_square(model, x), metrics=metrics)

    with pytest.raises(UsageError, match=message):
        sw.parallelize(models.Stack(1), loss_fn, models.features(2), sw.init(), compile=False)
