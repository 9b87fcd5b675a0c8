"""Python that reads the values of the batch, or asserts something of activations, is captured."""

import models
import pytest
import torch
from internals import captures
from ranks import on_ranks, rank
from reference import Twins, close
from torch.nn import functional

import shardweave as sw
from shardweave.errors import CaptureError


def branches(model, ids):
    return models.next_token(model, ids) * (2 if (ids > 33).any() else 3)


def slices(model, ids):
    lengths = (ids[:1, :2].sum(1) % 2 + 3).tolist()
    return models.next_token(model, ids[:, : max(lengths)])


def selects(model, ids):
    is_scored = ids[:, 1:] % 3 > 0
    logits = model(ids[:, :-1])[is_scored]
    return functional.cross_entropy(logits, ids[:, 1:].masked_select(is_scored))


def counts(model, ids):
    distinct, times = ids.unique(return_counts=True)
    scale = torch.tensor([times.max(), times.sum() + len(distinct), 1.5]).mean()
    return model(distinct.repeat_interleave(times % 2 + 1)).square().mean() * scale / 100


def aligns(model, ids):
    lengths, targets = torch.full((len(ids),), 6), ids[:, 0] % 2 + 1
    return functional.ctc_loss(model(ids).log_softmax(-1).transpose(0, 1), ids, lengths, targets)


@pytest.mark.exhaustive_unless(pipeline=1)
@pytest.mark.exhaustive_unless(loss_fn=branches)
@pytest.mark.parametrize("pipeline", [1, 2])
@pytest.mark.parametrize("loss_fn", [branches, slices, selects, counts, aligns])
@on_ranks(2)
def test_values_of_the_batch(loss_fn, pipeline):
    mesh = sw.init(pipeline=pipeline, device="cpu")
    twins = Twins("parallelize", models.Language(1), loss_fn, models.tokens(4), mesh)
    for seed in range(1, 9, 2):
        twins.check_parts(
            [models.tokens(2, seed), models.tokens(2, seed + 1)], rtol=1e-4, atol=2e-5
        )
    assert twins.step.is_captured and captures(twins.step) <= 4


@on_ranks(1)
def test_a_selection_is_compiled_for_any_count():
    twins = Twins("parallelize", models.Language(0), selects, models.tokens(4), compile=True)
    for seed in range(1, 5):
        twins.check(models.tokens(4, seed))
    assert captures(twins.step) == 2


class Warming(models.Stack):
    def __init__(self):
        super().__init__(1)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (1 if self.calls > 1 else 5)


@on_ranks(1)
def test_a_buffer_that_the_step_updates_is_not_read_ahead():
    model = torch.nn.Sequential(Warming(), torch.nn.Linear(8, 8))
    twins = Twins("parallelize", model, models.mean_square, models.features(2))
    twins.check_parts([models.features(2, 1), models.features(2, 2)])
    twins.check_state()
    assert twins.step.plan.workload.eager.keys() == {"0"}


@on_ranks(2)
def test_a_bad_label_raises_on_every_rank():
    def validated(model, ids):
        if ids.max() >= models.VOCABULARY:
            raise ValueError(f"No token is {ids.max().item()}.")
        return models.next_token(model, ids)

    twins = Twins("parallelize", models.Language(1), validated, models.tokens(4))
    with pytest.raises(CaptureError, match="No token is 99") as raised:
        twins.step(models.tokens(2).fill_(99 if rank() else 1))
    assert isinstance(raised.value, ValueError) == bool(rank())
    twins.check()


def raises(x):
    if not x.isfinite().all():
        raise FloatingPointError("not finite")


def asserts(x):
    assert x.abs().max() < 1e3, f"too large: {x.abs().max().item()}"


def checks(x):
    torch._check_tensor_all(x == x)


def validates(x):
    torch.distributions.Normal(x, 1.0, validate_args=True)


class Checked(models.Block):
    def __init__(self, check):
        super().__init__()
        self.check = check

    def forward(self, x):
        x = super().forward(x)
        self.check(x)
        return x


@pytest.mark.parametrize(
    ("check", "kind", "pipeline"),
    [
        (raises, FloatingPointError, 1),
        (raises, FloatingPointError, 2),
        (asserts, AssertionError, 2),
        (checks, RuntimeError, 1),
        (validates, ValueError, 1),
    ],
)
@on_ranks(2)
def test_an_assertion_on_activations_is_deferred(check, kind, pipeline):
    model, mesh = torch.nn.Sequential(Checked(check), Checked(check)), sw.init(pipeline=pipeline)
    twins = Twins("parallelize", model, models.mean_square, models.features(4), mesh)
    twins.check()
    assert not twins.step.plan.workload.eager
    is_bad = sw.data_rank(mesh)[0] == 0
    with pytest.raises(kind, match=r"in 0 at .*test_values\.py:\d+") as raised:
        twins.step(models.features(4 // mesh["shard"].size()) * (torch.nan if is_bad else 1))
    assert isinstance(raised.value, CaptureError)
    twins.check_gradients()  # The failed step has added nothing.


@on_ranks(1)
def test_a_failed_assertion_leaves_the_buffers_alone():
    model = torch.nn.Sequential(Checked(raises), torch.nn.BatchNorm1d(8))
    twins = Twins("parallelize", model, models.mean_square, models.features(4))
    with pytest.raises(FloatingPointError):
        twins.step(models.features(4) * torch.nan)
    twins.check_state()


@on_ranks(1)
def test_a_branch_that_only_may_raise_is_no_assertion():
    def may_raise(x):
        if (x > 0).any() and x.max().item() < -1:
            raise ValueError("never")

    model = torch.nn.Sequential(Checked(may_raise), torch.nn.Linear(8, 8))
    twins = Twins("parallelize", model, models.mean_square, models.features(4))
    twins.check()
    assert twins.step.plan.workload.eager.keys() == {"0"}


@on_ranks(1)
def test_layer_drop_at_a_rate_of_zero_is_captured():
    def loss_fn(model, x):
        return models.mean_square(model.layers[0] if torch.rand([]) < 0.0 else model, x)

    x, model = models.features(2), models.Stack(2)
    expected = models.mean_square(model, x).detach()
    close(sw.parallelize(model, loss_fn, x, sw.init(), compile=False)(x), expected)
