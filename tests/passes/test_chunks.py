"""The head and the loss run a chunk of tokens at a time, whatever the loss is."""

import contextlib
import copy
import weakref
from unittest import mock

import losses
import models
import pytest
import torch
from losses import VOCABULARY, Pair, scored
from models import decoder, tokens
from ranks import on_ranks
from reference import Twins, close, whole
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

import shardweave as sw
from shardweave.ir.sized import SizedKernel
from shardweave.passes import chunks
from shardweave.plan import chunks as sizes

ROWS, LENGTH, CHUNK = 4, 40, 20
SKIPPING = [
    losses.cross_entropy,
    losses.classes_second,
    losses.class_weights,
    losses.capped,
    losses.smoothed,
    losses.masked_afterwards,
    losses.with_accuracy,
    losses.selected_by_a_mask,
    losses.preferences,
    losses.scaled_in_place,
    losses.head_by_einsum,
    losses.some_soft_targets,
]


@contextlib.contextmanager
def small_chunks():
    """Lets these small heads count as large."""
    limits = sizes.ChunkLimits(CHUNK, CHUNK, CHUNK)
    with (
        mock.patch.object(chunks, "SMALLEST_LOGITS", 0),
        mock.patch.multiple(sizes, HOST_LIMITS=limits, GPU_LIMITS=limits),
    ):
        yield


class Watch(TorchDispatchMode):
    """Counts the tokens in products with the vocabulary, and notes the most logits in a tensor."""

    def __init__(self):
        super().__init__()
        self.tokens = self.most_logits = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, FakeTensor):  # An audit traces the step again.
            return result
        if op.__name__.startswith(("mm", "addmm", "bmm")):
            (rows, inner), (_, columns) = (each.shape[-2:] for each in args[-2:])
            if VOCABULARY in (rows, inner, columns):
                self.tokens += rows * inner * columns // (VOCABULARY * 8)
        if isinstance(result, torch.Tensor) and VOCABULARY in result.shape:
            self.most_logits = max(self.most_logits, result.numel() // VOCABULARY)
        return result


def twins_for(loss_fn, mesh=None, **options):
    twins = Twins("parallelize", Pair(), loss_fn, scored(ROWS), mesh, **options)
    twins.loss_fn = losses.as_scalar(loss_fn)
    return twins


def watched(run):
    with Watch() as watch:
        run()
    return watch


@pytest.mark.parametrize("loss_fn", losses.LOSSES, ids=lambda each: each.__name__)
@on_ranks(1)
@small_chunks()
def test_any_loss_is_exact_and_multiplies_nothing_twice(loss_fn):
    twins = twins_for(loss_fn)
    twins.check()
    assert "tokens at a time" in twins.step.plan.summary()["chunked loss"]
    ours = watched(lambda: twins.step(twins.batch))

    def plain_step():
        result = twins.loss_fn(twins.reference, twins.batch)
        (result[0] if isinstance(result, tuple) else result).backward()

    share = twins.batch["mask"].float().mean() if loss_fn in SKIPPING else 1
    assert 0 < ours.tokens <= round(float(share * watched(plain_step).tokens))
    assert ours.most_logits <= (CHUNK if loss_fn in losses.SUMS_OVER_TOKENS else ROWS * LENGTH)
    expected = twins.loss_fn(twins.reference, twins.batch)
    expected = expected[0] / expected[1] if isinstance(expected, tuple) else expected
    close(twins.step.evaluate(twins.batch), expected.detach())


@on_ranks(1)
@small_chunks()
def test_a_budget_trades_the_kept_logits_for_a_second_product():
    with mock.patch.object(sizes, "_KEPT_SHARE", 0.01):
        twins = twins_for(losses.preferences, memory_budget="3MB")
    twins.check()
    assert "twice" in twins.step.plan.summary()["chunked loss"]
    assert watched(lambda: twins.step(twins.batch)).most_logits <= CHUNK


@on_ranks(1)
@small_chunks()
def test_float64_keeps_its_precision():
    twins = Twins("parallelize", Pair().double(), losses.cross_entropy, scored(3))
    twins.check()
    ours, exact = (each.student.head.weight.grad for each in (twins.model, twins.reference))
    close(whole(ours), exact, rtol=1e-11, atol=1e-13)


@on_ranks(1)
@small_chunks()
def test_a_metric_of_the_logits():
    twins = twins_for(losses.with_accuracy)
    twins.check()
    right, count = losses.with_accuracy(twins.reference, twins.batch).metrics["accuracy"]
    assert right > 0
    close(twins.step.metrics["accuracy"], right / count)


@pytest.mark.parametrize("count", [0, 1, ROWS * LENGTH])
@on_ranks(1)
@small_chunks()
def test_any_number_of_scored_tokens(count):
    def total(model, batch):
        return losses.masked_afterwards(model, batch)[0] / 100

    mask = (torch.arange(ROWS * LENGTH) < count).view(ROWS, LENGTH)
    twins_for(total).check(scored(ROWS) | {"mask": mask})


@on_ranks(1)
@small_chunks()
def test_a_learnt_mask_gets_its_gradient_where_it_is_zero():
    def gated(model, batch):
        picked = model(batch["ids"]).log_softmax(-1)[..., 0]
        return ((picked * model.gate).sum(1) + 1).square().mean() / 1e4

    model = Pair()
    model.gate = torch.nn.Parameter((torch.arange(LENGTH) % 2).float())
    twins = Twins("parallelize", model, gated, scored(ROWS))
    twins.check()
    assert "chunked loss" in twins.step.plan.summary()


def returned(model, batch):
    logits = model(batch["ids"])
    return sw.Result(logits.square().mean(), outputs=logits)


def across_tokens(model, batch):
    logits = model(batch["ids"])
    return (logits[:, 1:] - logits[:, :-1]).square().mean()


def over_the_sequence(model, batch):
    return model(batch["ids"]).log_softmax(1).mean()


@pytest.mark.parametrize(
    ("loss_fn", "why"),
    [
        (returned, "among the outputs"),
        (across_tokens, "sub cannot take tokens apart"),
        (over_the_sequence, "cannot take tokens apart"),
    ],
)
@on_ranks(1)
@small_chunks()
def test_the_plan_says_why_logits_are_whole(loss_fn, why):
    twins = twins_for(loss_fn)
    twins.check()
    assert why in twins.step.plan.summary()["whole logits"]


@pytest.mark.exhaustive_unless(schedule="zbv")
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zbv"])
@pytest.mark.parametrize("loss_fn", [losses.smoothed, losses.preferences])
@on_ranks(2)
@small_chunks()
def test_in_a_pipeline(schedule, loss_fn):
    mesh = sw.init(pipeline=2, device="cpu")
    twins = twins_for(loss_fn, mesh, microbatches=2, schedule=schedule, recompute="full")
    twins.check_parts([scored(2, seed) for seed in range(2)])
    assert "student.head" in twins.step.plan.summary()["chunked loss"]


@on_ranks(2)
@small_chunks()
def test_heads_stay_on_their_stages():
    twins = twins_for(losses.distillation, sw.init(pipeline=2, device="cpu"))
    assert "another stage" in twins.step.plan.summary()["whole logits"]
    expected = losses.distillation(twins.reference, twins.batch).detach()
    close(twins.step.evaluate(twins.batch), expected)


@pytest.mark.exhaustive_unless(both_backends="gloo", compile=False)
@pytest.mark.usefixtures("both_backends")
@pytest.mark.parametrize("compile", [False, True])
@on_ranks(2)
@small_chunks()
def test_sharded_with_lengths_that_vary(compile):
    model, loss_fn, _ = decoder(1, vocab_size=VOCABULARY)

    def batch(length):
        ids = tokens(4, length, length, VOCABULARY)
        return {"input_ids": ids, "labels": ids.where(torch.arange(length) > 4, -100)}

    twins = Twins("parallelize", model, loss_fn, batch(30), compile=compile)
    for length in (30, 17, 23, 6):
        twins.check(batch(length))
    assert "lm_head" in twins.step.plan.summary()["chunked loss"]


@on_ranks(1)
@small_chunks()
def test_bf16_is_as_near_to_fp32_as_without_chunks():
    model, batch = Pair(), scored(ROWS)
    exact, half = copy.deepcopy(model), copy.deepcopy(model).bfloat16()

    def loss_fn(model, batch):
        return losses.cross_entropy(lambda ids: model(ids).float(), batch)

    for each in (exact, half):
        loss_fn(each, batch).backward()
    precision = sw.Precision(param=torch.bfloat16)
    mesh = sw.init(device="cpu")
    sw.parallelize(model, loss_fn, batch, mesh, precision=precision, compile=False)(batch)
    wanted = exact.student.head.weight.grad
    ours = (model.student.head.weight.grad.full_tensor() - wanted).norm()
    assert 0 < ours < 1.2 * (half.student.head.weight.grad - wanted).norm()


@on_ranks(2)
def test_a_chunks_results_are_freed_before_the_next_one_runs():
    run, made, held = SizedKernel.__call__, [], []

    def watched(kernel, size, inputs):
        held.append(sum(each() is not None for each in made))
        results = run(kernel, size, inputs)
        made[:] = map(weakref.ref, results)
        return results

    torch.manual_seed(0)
    model, ids = models.Language(1, vocabulary=2**14), models.tokens(2, length=300)
    step = sw.parallelize(model, models.next_token, ids, sw.init(device="cpu"), compile=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SizedKernel, "__call__", watched)
        step(ids)
    assert len(held) > 1 and not any(held)
