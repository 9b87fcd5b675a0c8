"""A module that branches on activations runs as Python, and the rest of the step stays captured."""

import warnings
from contextlib import nullcontext

import models
import pytest
import torch
from internals import captures
from ranks import on_ranks
from reference import Twins, close, sgd, whole
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardweave as sw
from shardweave.errors import CaptureError


class Experts(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.router = nn.Linear(8, 4)
        self.experts = nn.ModuleList(models.Block(dropout=dropout) for _ in range(4))
        self.router.bias.data[3] = -100  # No token ever chooses the last expert.

    def forward(self, x):
        gate, chosen = self.router(x).softmax(-1).max(-1)
        mixed = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            mixed[chosen == expert] = self.experts[expert](x[chosen == expert])
        return mixed * gate[..., None]


class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.before, self.inner, self.after = nn.Linear(8, 8), inner, nn.Linear(8, 8)

    def forward(self, x):
        return x + self.after(self.inner(self.before(x)))


class Checkpointed(Around):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def stack_of(make, block=Around):
    return nn.Sequential(block(make()), block(make()))


def eager_modules(twins):
    return set(twins.step.plan.workload.eager)


INNER = {"0.inner", "1.inner"}


@pytest.mark.parametrize(
    ("pipeline", "block", "options"),
    [
        (1, Around, {"reshard_after_forward": True}),
        (1, Around, {"recompute": "full"}),
        (1, Around, {"compile": True}),
        (1, Checkpointed, {}),
        (2, Around, {"schedule": "zbv", "microbatches": 2}),
    ],
)
@on_ranks(2)
def test_looped_experts(pipeline, block, options):
    model, mesh = stack_of(Experts, block), sw.init(pipeline=pipeline, device="cpu")
    twins = Twins("parallelize", model, models.mean_square, models.features(8), mesh, **options)
    twins.train(sgd, steps=2)
    assert twins.reference[0].inner.experts[3].up.weight.grad is None
    assert eager_modules(twins) == INNER
    assert "0.inner, 1.inner, because of test_eager_regions.py:" in str(twins.step.plan)
    assert "chosen.unique()" in str(twins.step.plan)


@pytest.mark.usefixtures("strict_backend")
@on_ranks(2)
def test_looped_experts_at_changing_sizes():
    twins = Twins("parallelize", stack_of(Experts), models.mean_square, models.features(8))
    for rows in (6, 10, 4):
        twins.check(models.features(rows, rows))
    assert captures(twins.step) == 2
    x = models.features(4)
    close(twins.step.predict(lambda model, x: model(x), x), twins.reference(x).detach())


@pytest.mark.parametrize("recompute", ["none", "full"])
@on_ranks(1)
def test_dropout_inside_draws_what_one_process_would(recompute):
    model, x = stack_of(noisy_experts), models.features(8)
    twins = Twins("parallelize", model, models.mean_square, x, recompute=recompute)
    for run in (twins.step, lambda x: models.mean_square(twins.reference, x).backward()):
        torch.manual_seed(1)
        run(x)
    twins.check_gradients()


class Gated(nn.Module):
    """Probes have inputs near 1, so they never take the branch for large ones."""

    def __init__(self, rare):
        super().__init__()
        self.rare, self.overflows = rare, 0
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8, affine=False)

    def forward(self, x):
        return self.rare(self, x) if x.abs().max() > 100 else self.linear(x)


def ignores_its_input(module, x):
    return torch.ones_like(x)


def updates_a_buffer(module, x):
    return module.norm(x)


def changes_shape(module, x):
    return module.linear(x).mean(0, keepdim=True) / 1e3


class SideLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, side):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones(())


def injects_a_side_loss(module, x):
    return SideLoss.apply(x / 1e3, module.linear(x / 1e3).square().mean())


@pytest.mark.parametrize("rare", [ignores_its_input, updates_a_buffer, changes_shape])
@on_ranks(1)
def test_a_branch_that_no_probe_has_taken(rare):
    model = nn.Sequential(nn.BatchNorm1d(8, affine=False), Around(Gated(rare)), Around(nn.Tanh()))
    twins = Twins("parallelize", model, models.mean_square, models.features(4))
    twins.check()
    for each in twins.both():
        each[1].before.bias.data.add_(200)
    twins.check(rtol=1e-3, atol=1e-4)
    twins.check_state(rtol=1e-3, atol=1e-4)
    assert eager_modules(twins) == {"1" if rare is changes_shape else "1.inner"}


@on_ranks(1)
def test_a_side_loss_inside_is_weighted_as_the_loss_is():
    model = nn.Sequential(Around(Gated(injects_a_side_loss)), Around(nn.Tanh()))
    model[0].before.bias.data.add_(200)
    Twins("parallelize", model, models.mean_square, models.features(4), microbatches=2).check()


def counts(module, x):
    module.overflows += 1
    return module.linear(x / 1e3)


@on_ranks(2)
def test_state_that_a_rare_branch_sets_is_seen_by_the_loss():
    def loss_fn(model, x):
        return models.mean_square(model, x) * (1 + model[0].inner.overflows)

    model = nn.Sequential(Around(Gated(counts)), Around(nn.Tanh()))
    model[0].before.bias.data.add_(200)
    twins = Twins("parallelize", model, loss_fn, models.features(4))
    with pytest.warns(sw.ShardweaveWarning, match="0.inner cannot run eagerly by itself"):
        twins.check()
    assert model[0].inner.overflows == 1


PENALTIES = []


def appends_to_a_global(module, x):
    PENALTIES.append(module.linear(x / 1e3).square().mean())
    return x / 1e3


def reads_another_weight(module, x):
    return x / 1e3 @ module.others[0].weight


def returns_its_input(module, x):
    return x


def hooks_its_input(module, x):
    x.register_hook(lambda gradient: gradient / 2)
    return module.linear(x)


class Editing(Around):
    def forward(self, x):
        hidden = self.before(x)
        result = self.inner(hidden).mul_(2)
        return self.after(result + hidden) / 1e2


@pytest.mark.parametrize(
    "rare", [appends_to_a_global, reads_another_weight, returns_its_input, hooks_its_input]
)
@on_ranks(1)
def test_a_rare_branch_that_reaches_beyond_its_module(rare):
    def loss_fn(model, x):
        PENALTIES.clear()
        return models.mean_square(model, x) + sum(PENALTIES)

    model = nn.Sequential(Editing(Gated(rare)), Around(nn.Tanh()))
    if rare is reads_another_weight:
        model[0].inner.others = [model[1].after]
    model[0].before.bias.data.add_(200)
    warnings.simplefilter("ignore", sw.ShardweaveWarning)  # Some end up wholly eager.
    Twins("parallelize", model, loss_fn, models.features(4)).check()


class Stashing(Experts):
    def forward(self, x):
        self.balance = self.router(x).sigmoid().mean()
        return super().forward(x)


class Balanced(Around):
    def forward(self, x):
        return super().forward(x) * self.inner.balance


def noisy_experts():
    return Experts(dropout=0.5)


class Switched(Around):
    def forward(self, x):
        self.inner.eval()
        x = super().forward(x)
        self.inner.train()
        return x


@pytest.mark.parametrize(
    ("inner", "block", "expected"),
    [
        (Stashing, Around, INNER),
        (Stashing, Balanced, {"0", "1"}),
        (noisy_experts, Switched, {"0", "1"}),
    ],
    ids=["an unread stash", "a stash that is read", "a mode that the caller sets"],
)
@on_ranks(1)
def test_a_region_grows_to_hold_what_it_shares(inner, block, expected):
    model = stack_of(inner, block)
    twins = Twins("parallelize", model, models.mean_square, models.features(8))
    twins.train(sgd, steps=2)
    assert eager_modules(twins) == expected


@on_ranks(2)
def test_a_pipeline_says_why_a_module_cannot_run_alone():
    def loss_fn(model, x):
        return models.mean_square(model, x) + model[0].inner.balance

    with pytest.raises(CaptureError, match=r"0.inner cannot run eagerly.*does not return"):
        sw.parallelize(stack_of(Stashing), loss_fn, models.features(4), sw.init(pipeline=2))


class Widest(nn.Module):
    """Scales by the largest input so far, which it keeps in Python."""

    def __init__(self):
        super().__init__()
        self.widest, self.linear = 0.0, nn.Linear(8, 8)

    def forward(self, x):
        self.widest = max(self.widest, x.abs().max().item())
        return self.linear(x / self.widest)


@pytest.mark.parametrize("is_read", [False, True])
@on_ranks(1)
def test_state_that_follows_the_batches(is_read):
    def loss_fn(model, x):
        return models.mean_square(model, x) * (model[0].widest if is_read else 1)

    model, x = nn.Sequential(Widest(), nn.Linear(8, 8)), models.features(2)
    with pytest.warns(sw.ShardweaveWarning, match="widest") if is_read else nullcontext():
        twins = Twins("parallelize", model, loss_fn, x, recompute="auto" if is_read else "full")
        for factor in (1, 4, 2):
            twins.check_parts([x * factor, x * 3 * factor, x])
            assert model[0].widest == twins.reference[0].widest
    assert is_read or eager_modules(twins) == {"0"}


class Scan(nn.Module):
    def __init__(self):
        super().__init__()
        self.decay = nn.Parameter(torch.rand(8))

    def forward(self, x):
        states = [x[:, 0]]
        for position in range(1, x.shape[1]):
            states.append(self.decay * states[-1] + x[:, position])
        return torch.stack(states, 1)


@pytest.mark.exhaustive_unless(pipeline=2)
@pytest.mark.parametrize("pipeline", [1, 2])
@on_ranks(2)
def test_a_loop_over_a_length_that_keeps_changing(pipeline):
    def batch_of(length):
        return models.features(4 * length, length).view(4, length, 8)

    mesh = sw.init(pipeline=pipeline, device="cpu")
    twins = Twins("parallelize", stack_of(Scan), models.mean_square, batch_of(3), mesh)
    assert not eager_modules(twins)
    for length in range(4, 9):
        twins.check(batch_of(length))
    assert captures(twins.step) == 2 and eager_modules(twins) == INNER
    twins.check(batch_of(3))
    assert not eager_modules(twins)


@on_ranks(2)
def test_a_model_on_the_meta_device_in_bf16():
    with torch.device("meta"):
        model = stack_of(Experts)
    x, precision = models.features(8), sw.Precision(torch.bfloat16)

    def loss_fn(model, x):
        return models.mean_square(model, x.bfloat16())

    step = sw.parallelize(model, loss_fn, x, sw.init(), precision=precision, compile=False)
    reference = stack_of(Experts)
    reference.load_state_dict(sw.full_state_dict(model))
    expected = loss_fn(reference.bfloat16(), x)
    expected.backward()
    close(step(x), expected.detach().float())
    gradient = whole(model[1].inner.router.weight.grad)
    close(gradient, reference[1].inner.router.weight.grad.float(), rtol=2e-2, atol=1e-4)
