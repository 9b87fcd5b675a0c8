"""A captured step follows Python's state, or says why it cannot."""

import copy
import functools
import importlib
import itertools
import os
import random
import sys
import time
import types
from unittest import mock

import internals
import numpy as np
import pytest
import torch
from models import Stack, features, mean_square
from ranks import on_ranks, rank
from reference import Twins, close, own_slice, sgd, stepper
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import shardweave as sw
from shardweave.capture.authorship import Authorship
from shardweave.capture.on_use import WatchedOnUse
from shardweave.errors import CaptureError


def eagerly(match):
    return pytest.warns(sw.ShardweaveWarning, match=match)


def losses_with(make_loss, steps=3, model=None, between=lambda: None, **options):
    """Checks a step against one process, each with a loss function of its own."""
    twins = Twins("parallelize", model or Stack(1), make_loss(), features(4), **options)
    twins.loss_fn = make_loss()
    for _ in range(steps):
        twins.check()
        between()
    return twins


def scaled_by(source):
    return lambda model, x: mean_square(model, x) * source()


def halves():
    yield from itertools.count(0.5)


def through_a_tuple():
    pair = (iter([1.0, 2.0, 3.0]), None)
    return lambda: next(pair[0])


HIDDEN = {
    "numpy": lambda: np.random.default_rng(0).random,
    "legacy numpy": lambda: functools.partial(np.random.RandomState(0).uniform, 1, 2),
    "python": lambda: random.Random(0).random,
    "counter": lambda: functools.partial(next, itertools.count(1)),
    "generator": lambda: halves().__next__,
    "tuple": through_a_tuple,
}


@pytest.mark.parametrize("name", HIDDEN)
@on_ranks(1)
def test_hidden_state_runs_eagerly_and_tracing_uses_none_of_it(name):
    with eagerly(r"test_stale_capture\.py:\d+ .* whose state cannot be watched"):
        losses_with(lambda: scaled_by(HIDDEN[name]()))


@on_ranks(1)
def test_hidden_state_that_the_step_leaves_alone_is_harmless():
    class Trainer:
        def __init__(self):
            self.batches, self.generator = halves(), np.random.default_rng(0)

        def loss(self, model, x):
            return mean_square(model, x)

    trainer = Trainer()
    twins = losses_with(lambda: trainer.loss, between=lambda: trainer.generator.random())
    assert internals.captures(twins.step) == 1
    assert next(trainer.batches) == 0.5


class Slotted:
    __slots__ = ("__scale",)

    def set(self, scale):
        self.__scale = scale

    def get(self):
        return self.__scale


class Inheriting(Slotted):
    __slots__ = ()


@on_ranks(1)
def test_state_in_unusual_places_is_followed():
    slotted, table, cells = Inheriting(), {"scale": 1.0}, np.ones(1)
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1.0)
    deep = innermost = types.SimpleNamespace(scale=1.0)
    for _ in range(150):
        deep = types.SimpleNamespace(inner=deep)
    slotted.set(1.0)
    get, look_up = slotted.get, table.get

    def scale():
        inner = deep
        while hasattr(inner, "inner"):
            inner = inner.inner
        rate = optimizer.param_groups[0]["lr"]
        return get() * look_up("scale") * float(cells[0]) * rate * inner.scale

    twins = losses_with(lambda: scaled_by(scale), steps=1)
    for change in (
        lambda: slotted.set(2.0),
        lambda: table.update(scale=0.3),
        lambda: cells.fill(0.7),
        lambda: optimizer.param_groups[0].update(lr=0.9),
        lambda: setattr(innermost, "scale", 1.1),
    ):
        twins.check()  # The graph's second step. No audit precedes its third, so a guard must notice.
        change()
        twins.check()
    assert twins.step.is_captured


loss = 0.0


@on_ranks(1)
def test_an_attribute_is_not_the_global_of_the_same_name():
    def between():
        globals()["loss"] += 1

    twins = losses_with(
        lambda: lambda model, x: types.SimpleNamespace(loss=mean_square(model, x)).loss,
        between=between,
    )
    assert internals.captures(twins.step) == 1


@pytest.mark.parametrize("how", ["manual_seed", "fork_rng"])
@on_ranks(1)
def test_seeding_inside_the_step_counts(how):
    def noise():
        with torch.random.fork_rng(enabled=how == "fork_rng"):
            torch.manual_seed(3)
            return torch.rand(())

    with eagerly("seeds or rewinds"):
        losses_with(lambda: scaled_by(noise))


class Centred(Stack):
    mean = None

    def forward(self, x):
        if self.mean is None:
            self.mean = x.mean(0)
        return super().forward(x - self.mean)


class Hooking(Stack):
    is_hooked = False

    def forward(self, x):
        y = super().forward(x)
        if not self.is_hooked:
            self.is_hooked = True
            self.layers[0].up.register_forward_hook(lambda _, args, output: output * 2)
        return y


class HookingAWeight(Hooking):
    def forward(self, x):
        if not self.is_hooked:
            self.is_hooked = True
            self.layers[0].up.weight.register_hook(lambda gradient: gradient * 2)
        return Stack.forward(self, x)


@pytest.mark.parametrize("kind", [Centred, Hooking, HookingAWeight])
@on_ranks(1)
def test_a_first_call_that_sets_something_up_runs_for_real(kind):
    with eagerly("Such a step runs eagerly"):
        twins = Twins("parallelize", kind(1), mean_square, features(4))
    for seed in range(3):
        twins.check(features(4, seed))
    assert twins.step.is_captured


@functools.cache
def ramp(width):
    return torch.arange(width) / width


class Caching(Stack):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(8).cos()
        return super().forward(x * self.table + ramp(8))


@on_ranks(1)
def test_caches_of_constants_are_captured_and_keep_no_fake():
    ramp.cache_clear()
    assert losses_with(lambda: mean_square, model=Caching(1)).step.is_captured
    made_later = functools.cache(lambda: torch.arange(3.0).sum())
    assert losses_with(lambda: scaled_by(made_later)).step.is_captured


class Tracking(Stack):
    def __init__(self):
        super().__init__(1)
        self.register_buffer("seen", torch.zeros(8))

    def forward(self, x):
        self.seen.data = self.seen * 0.5 + x.mean(0)
        return super().forward(x + self.seen)


@on_ranks(1)
def test_data_assigned_to_a_buffer_is_kept():
    Twins("parallelize", Tracking(), mean_square, features(4)).train(sgd)


def from_the_environment():
    return float(os.environ["SCALE_FOR_A_TEST"])


@on_ranks(2)
def test_the_audit_says_since_which_step():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCALE_FOR_A_TEST", "1")
        twins = losses_with(lambda: scaled_by(from_the_environment), steps=2)
        patch.setenv("SCALE_FOR_A_TEST", "2")
        twins.step(features(2))
        with pytest.raises(CaptureError, match=r"Since step 3 .* step 4 has found"):
            twins.step(features(2))
        with eagerly("stale"):
            twins.check()


@on_ranks(1)
def test_a_clock_is_caught_before_it_does_harm():
    model, mesh = Stack(1), sw.init(device="cpu")
    step = stepper("parallelize", model, scaled_by(time.perf_counter), features(2), mesh)
    with eagerly("cannot be watched"):
        first, second = (float(step(features(2))) for _ in range(2))
    assert first < second


@on_ranks(1)
def test_tracing_leaves_state_as_it_found_it():
    counts, slotted = np.zeros(1), Inheriting()
    slotted.set(0)

    class Counter:
        calls = 0

    def loss_fn(model, x):
        counts[0] += 1
        slotted.set(slotted.get() + 1)
        Counter.calls += 1
        return mean_square(model, x) * random.random() * np.random.rand()

    before = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state()
    model = Stack(1)
    torch.set_rng_state(before[2])
    with eagerly("random numbers"):
        stepper("parallelize", model, loss_fn, features(2), sw.init(device="cpu"))
    assert (counts[0], slotted.get(), Counter.calls) == (0, 0, 0)
    assert random.getstate() == before[0] and np.random.get_state()[2] == before[1][1]
    assert torch.equal(torch.get_rng_state(), before[2])


def test_libraries_are_known_by_what_they_are(tmp_path, monkeypatch):
    installed, project = tmp_path / "anywhere", tmp_path / "project"
    (installed / "some_tool-1.0.dist-info").mkdir(parents=True)
    project.mkdir()
    for folder, name in (
        (installed, "some_tool"),
        (installed, "my_models"),
        (project, "my_helpers"),
    ):
        (folder / f"{name}.py").write_text("class Thing: pass")
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setitem(sys.modules, name, importlib.import_module(name))
    authors = Authorship([sys.modules["my_models"].Thing, nn.Linear])
    names = ["my_models", "my_helpers", "some_tool", "torch.nn", "transformers", "json"]
    assert list(filter(authors.is_users, names)) == ["my_models", "my_helpers"]


@on_ranks(2)
def test_a_gradient_that_is_only_looked_at_stays_out_of_grad():
    def loss_fn(model, x):
        loss = mean_square(model, x)
        torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        return loss

    def branching(model, x):
        return loss_fn(model, x) * (2 if model(x).abs().sum() > 0 else 1)

    Twins("parallelize", Stack(1), loss_fn, features(4), microbatches=2).check()
    with eagerly("tensor's values"):
        Twins("parallelize", Stack(1), branching, features(4), microbatches=2).check()


class Inject(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, side):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


@pytest.mark.parametrize("is_eager", [False, True])
@pytest.mark.parametrize("is_pair", [False, True])
@on_ranks(2)
def test_a_side_loss_injected_in_backward_has_its_scale(is_eager, is_pair):
    def mean(model, x):
        hidden = model.layers[0](x)
        side = hidden.square().mean() + model.layers[1].norm.weight.square().sum()
        return mean_square(model.layers[2], Inject.apply(hidden, side))

    def loss_fn(model, x):
        assert not is_eager or model(x).abs().sum().item() > 0
        return (mean(model, x) * len(x), len(x)) if is_pair else mean(model, x)

    with eagerly("tensor's values") if is_eager else torch.enable_grad():
        twins = Twins("parallelize", Stack(3), loss_fn, features(10), microbatches=3)
    twins.loss_fn = mean
    twins.check()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 4, num_layers=2, batch_first=True)

    def forward(self, x):
        return self.lstm(x[:, None].repeat(1, 3, 1))[0]


@on_ranks(2)
def test_an_lstm_trains():
    with eagerly("fused recurrent kernel"):
        fused = Twins("parallelize", Recurrent(), mean_square, features(4))
    fused.train(sgd, steps=2)
    with torch.backends.mkldnn.flags(enabled=False):
        unrolled = Twins("parallelize", Recurrent(), mean_square, features(4))
        unrolled.train(sgd, steps=2)
    assert unrolled.step.is_captured


def with_cond(model, x):
    y = model(x)
    return torch.cond(x.abs().sum() > 0, torch.square, torch.abs, (y,)).mean()


def with_flex_attention(model, x):
    heads = x.view(-1, 1, 1, 8).repeat(1, 1, 2, 2)
    return mean_square(model, flex_attention(heads, heads, heads)[:, 0, 0, :8])


@pytest.mark.parametrize("loss_fn", [with_cond, with_flex_attention])
@on_ranks(1)
def test_operators_that_take_functions_fall_back(loss_fn):
    with eagerly(r"test_stale_capture\.py:\d+"):
        twins = Twins("parallelize", Stack(1), loss_fn, features(4))
    twins.check()


@on_ranks(2)
def test_a_mistake_is_a_capture_error_with_its_line_on_every_rank():
    def loss_fn(model, x):
        return mean_square(model, x[:, : 8 - rank()])

    with pytest.raises(CaptureError, match=r"RuntimeError at .*models\.py:\d+") as caught:
        stepper("parallelize", Stack(1), loss_fn, features(2), sw.init(device="cpu"))
    assert isinstance(caught.value, RuntimeError) or not rank()


def branching(model, x):
    loss = mean_square(model, x)
    return loss * (2 if loss > 0 else 1)


@on_ranks(1)
def test_a_fall_back_recomputes_without_counting_twice():
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()) for _ in range(2))
    model, calls = nn.Sequential(*blocks), []
    with eagerly("tensor's values"):
        twins = Twins("parallelize", model, branching, features(4), recompute="full")
    model[0][0].register_forward_hook(lambda *_: calls.append(None))
    twins.train(sgd, steps=1, rtol=1e-4, atol=1e-5)
    assert len(calls) == 2


@on_ranks(1)
def test_a_fall_back_refuses_what_it_cannot_honour():
    mesh = sw.init(device="cpu")
    with pytest.raises(CaptureError, match=r"tensor's values.*memory_budget"):
        stepper("parallelize", Stack(1), branching, features(2), mesh, memory_budget="1GB")
    counting = scaled_by(HIDDEN["counter"]())
    with pytest.raises(CaptureError, match="Recomputing would do that twice"):
        stepper("parallelize", Stack(1), counting, features(2), mesh, recompute="full")


class Dropping(Stack):
    def forward(self, x):
        for layer in self.layers:
            x = x if torch.rand([]) < 0.5 and layer is not self.layers[0] else layer(x)
        return x


@pytest.mark.parametrize("mode", ["shard", "parallelize"])
@on_ranks(2)
def test_ranks_seeded_alike_drop_the_same_layers(mode):
    with eagerly("tensor's values") if mode == "parallelize" else torch.enable_grad():
        twins = Twins(mode, Dropping(5), mean_square, features(4))
    for seed in range(4):
        for model in twins.both():
            model.zero_grad()
        torch.manual_seed(seed)
        mean_square(twins.reference, twins.batch).backward()
        torch.manual_seed(seed)
        twins.step(own_slice(twins.batch, twins.mesh))
        twins.check_gradients()


@on_ranks(2)
def test_two_models_that_are_sharded_apart_train_together():
    both = nn.Sequential(Stack(1), Stack(1))
    twins = Twins("shard", Stack(1), mean_square, features(4))
    twins.model, twins.reference = both, copy.deepcopy(both)
    with eagerly("not in the model"):
        twins.step = stepper(
            "parallelize", both[0], lambda _, x: mean_square(both, x), features(2), twins.mesh
        )
    with pytest.raises(sw.ShardweaveError, match="in no sharded model"):
        twins.check()
    sw.shard(both[1], twins.mesh)
    twins.check()
    close(*(model(twins.batch) for model in twins.both()))


@pytest.mark.parametrize("is_read", [True, False])
@on_ranks(2)
def test_a_step_that_uses_grad_runs_eagerly(is_read):
    def loss_fn(model, x):
        if is_read:
            return mean_square(model, x) * (1 if model.layers[0].up.bias.grad is None else 2)
        model.zero_grad()
        return mean_square(model, x)

    with eagerly(r"uses the \.grad of layers\.0"):
        twins = Twins("parallelize", Stack(1), loss_fn, features(4))
    twins.check()
    expected = loss_fn(twins.reference, twins.batch)
    expected.backward()
    close(twins.step(own_slice(twins.batch, twins.mesh)), expected.detach())
    twins.check_gradients()


@on_ranks(1)
def test_what_a_step_stashes_never_shows_an_old_value():
    log, model = {"loss": 0.0, "parts": None}, Stack(1)
    model.last = torch.zeros(())
    model.register_buffer("kept", torch.zeros(()))

    def loss_fn(model, x):
        loss = mean_square(model, x)
        log.update(loss=loss.detach(), parts={"half": loss / 2})
        model.last = model.kept.copy_(loss.detach()) * 1
        return loss

    step = stepper("parallelize", model, loss_fn, features(2), sw.init(device="cpu"))
    for seed in range(4):
        close(step(features(2, seed)), model.kept)
        for stashed in (log["loss"], log["parts"]["half"], copy.deepcopy(model).last):
            for read in (float, lambda t: t + 1, lambda t: t.tolist(), "{:.2f}".format):
                with pytest.raises(sw.ShardweaveError, match="Return it in a Result"):
                    read(stashed)
        close(loss_fn(model, features(2)).detach(), model.last)
    assert step.is_captured


@on_ranks(1)
def test_global_hooks_and_computed_names_are_followed():
    settings = types.ModuleType("settings_of_a_test")
    settings.weight_a, globals()["computed_factor"], suffix = 1.0, 1.0, "a"

    def factor():
        return getattr(settings, f"weight_{suffix}") * globals()["computed_" + "factor"]

    twins = losses_with(lambda: scaled_by(factor), steps=4)
    settings.weight_a = 2.0
    for _ in range(4):  # Until the next step is one that no audit precedes.
        twins.check()
    globals()["computed_factor"] = 3.0
    for _ in range(4):
        twins.check()
    with nn.modules.module.register_module_forward_hook(lambda _, x, y: y * 0.9):
        twins.check()
    twins.check()


@pytest.mark.parametrize("source", ["torch", "numpy"])
@on_ranks(1)
def test_recomputing_a_block_with_its_own_generator_is_refused(source):
    own, numpys = torch.Generator(), np.random.default_rng(0)
    noise = {"torch": lambda: torch.rand(8, generator=own), "numpy": numpys.random}[source]
    model = Stack(2)
    model.layers[1].norm.register_forward_hook(lambda _, x, y: y * noise())
    wrap = sw.wrap.policy().with_settings("layers.1", recompute=True)
    sw.shard(model, sw.init(device="cpu"), wrap=wrap)
    with pytest.raises(sw.ShardweaveError, match=r"Recomputing layers\.1 gives another result"):
        mean_square(model, features(2)).backward()


@pytest.mark.parametrize("mode", ["shard", "parallelize"])
@on_ranks(1)
def test_a_librarys_forward_that_is_patched_later_counts(mode):
    twins = Twins(mode, Stack(1), mean_square, features(4))
    twins.train(sgd, steps=4)
    with mock.patch.object(nn.LayerNorm, "forward", lambda self, x: x * self.weight + self.bias):
        twins.check()
    twins.check()


class Host(WatchedOnUse):
    """Like a framework's trainer, it holds a counter beside what its loss reads."""

    def __init__(self):
        self.steps, self.scale, self.log = 0, 2.0, []

    def loss(self, model, x):
        return mean_square(model, x.to("cpu:0")) * self.scale

    def logging_loss(self, model, x):
        self.log.append("called")
        return mean_square(model, x)


@on_ranks(2)
def test_of_a_host_only_what_the_step_uses_is_watched():
    host = Host()
    twins = Twins("parallelize", Stack(1), host.loss, features(4))
    for host.steps, host.scale in enumerate([2.0, 2.0, 2.0, 3.0]):
        twins.check()
    assert twins.step._graphs.cache.captures == 2
    with eagerly("changes Python state"):
        step = sw.parallelize(Stack(1), host.logging_loss, features(2), twins.mesh)
    step(features(2))
    assert host.log == ["called"]
