"""Draws a model, a layout and what a user does next, and compares with one process after each action.

`SHARDWEAVE_SEEDS=100-400 pytest tests/runtime/test_differential.py` tries more seeds than the usual few.
"""

import contextlib
import copy
import math
import os
import random
import warnings

import pytest
import ranks
import torch
from models import VOCABULARY, Block, draw, next_token, tokens
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from reference import Twins, close, own_slice
from torch import nn
from torch.nn import functional

import shardweave as sw

FIRST, END = map(int, os.environ.get("SHARDWEAVE_SEEDS", "0-16").split("-"))
ACTIONS_EACH = 12
# In fp64 a slip shows long before rounding does. Only the loss comes back in fp32.
TOLERANCES = {"rtol": 1e-7, "atol": 1e-9}
LAYOUTS = [
    *({"shard": ranks} for ranks in (2, 2, 3)),
    {"replicate": 2, "shard": 1},
    {"replicate": 2, "shard": 2},
    *({"pipeline": 2, "shard": ranks} for ranks in (1, 1, 2)),
    {"context": 2, "shard": 1},
    {"expert": 2, "shard": 2},
    {"context": 2, "expert": 2, "shard": 2},
    {"context": 2, "tensor": 2, "shard": 1},
    {"context": 2, "pipeline": 2, "shard": 1},
    {"expert": 2, "shard": 4},
    {"expert": 2, "tensor": 2, "shard": 2},
    {"expert": 2, "pipeline": 2, "shard": 2},
]


class Mixing(nn.Module):
    """Attention and then experts. `_grouped_mm` has no fp64 kernel, so one is registered below."""

    def __init__(self, chance, width):
        super().__init__()
        self.heads, self.mask = chance.choice([1, 2]), chance.choice(["causal", "window", None])
        self.qkv, self.router = nn.Linear(width, 3 * width), nn.Linear(width, 4)
        self.up, self.down = (nn.Parameter(torch.randn(4, width, width) / 2) for _ in range(2))

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        places = torch.arange(x.shape[1])
        window = (places[:, None] - places).abs() < 3 if self.mask == "window" else None
        attended = functional.scaled_dot_product_attention(*heads, window, 0, self.mask == "causal")
        x = x + attended.transpose(1, 2).flatten(2)
        weights, chosen = self.router(x).flatten(0, 1).softmax(-1).topk(2)
        experts, order = chosen.flatten().sort()
        ends = experts.float().histc(4, 0, 3).cumsum(0, dtype=torch.int32)
        hidden = torch._grouped_mm(x.flatten(0, 1)[order // 2], self.up, ends).tanh()
        rows = torch._grouped_mm(hidden, self.down, ends) * weights.flatten()[order, None]
        return x + torch.zeros_like(x).flatten(0, 1).index_add(0, order // 2, rows).view_as(x)


def grouped_product(left, right, ends, *_):
    sizes = ends.diff(prepend=ends.new_zeros(1)).tolist()
    if right.dim() == 3:
        return torch.cat(list(map(torch.mm, left.split(sizes), right)))
    return torch.stack(list(map(torch.mm, left.split(sizes, 1), right.split(sizes))))


class Drawn(nn.Module):
    def __init__(self, chance, mixes):
        super().__init__()
        width = chance.choice([4, 6])
        self.mixing = Mixing(chance, width) if mixes else None
        self.embed, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.layers = nn.ModuleList(Block(width) for _ in range(chance.randint(2, 3)))
        self.gain = nn.Parameter(torch.ones(chance.choice([(), (1,), (width,)])))
        self.register_buffer("shift", torch.zeros(width))
        self.settings, self.skips = {"temperature": 1.0}, chance.random() < 0.5
        if chance.random() < 0.5:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        x = first = self.embed(ids) + self.shift
        x = self.mixing(x) if self.mixing else x
        for layer in self.layers:
            x = layer(x)
        x = (x + first if self.skips else x) * self.gain
        return self.head(x if self.training else x.tanh()) / self.settings["temperature"]


def summed(model, ids):
    return next_token(model, ids) * len(ids), len(ids)


def branching(model, ids):
    return next_token(model, ids) * (1 if ids.min() >= 0 else 2)


class Session:
    """Each public method is one thing that a user does, to both models."""

    def __init__(self, chance, layout):
        self._chance, self._mesh = chance, sw.init(device="cpu", **layout)
        self._is_pipelined = "pipeline" in layout
        self._is_split = not layout.keys().isdisjoint(["context", "expert"])
        needs_graph = self._is_pipelined or self._is_split
        self._mode = "parallelize" if needs_graph else chance.choice(["shard", "parallelize"])
        model = Drawn(chance, mixes=self._is_split)
        if chance.random() < 0.5:
            adapters = LoraConfig(r=2, target_modules=["up"], init_lora_weights=False)
            inject_adapter_in_model(adapters, model).head.requires_grad_(True)
        policy = sw.wrap.policy(chance.choice(["auto", sw.wrap.by_name([]), lambda module: True]))
        wraps = [policy, policy.on_largest_dim(), policy.ignoring(nn.LayerNorm)]
        options = {"wrap": chance.choice(wraps), "reshard_after_forward": chance.random() < 0.5}
        loss_fn = next_token
        if self._mode == "parallelize":
            loss_fn = chance.choice([next_token, summed, *[branching] * (not self._is_pipelined)])
            options["microbatches"] = chance.randint(1, 3)
            options["recompute"] = chance.choice(["none", "full"])
            options["schedule"] = chance.choice(["1f1b", "zbv"])
        self._twins = Twins(
            self._mode, model.double(), loss_fn, self._batch(), self._mesh, **options
        )
        self._new_optimizers()

    def _batch(self):
        lengths = [7, 7, 10] if self._is_split else [4, 4, 5]
        return tokens(12, self._chance.randrange(100), length=self._chance.choice(lengths))

    def _new_optimizers(self):
        kind = self._chance.choice([torch.optim.SGD, torch.optim.RMSprop, torch.optim.AdamW])
        # A large epsilon, or a gradient that is zero but for rounding would give a whole step.
        options = {"momentum": 0.5} if kind is torch.optim.SGD else {"eps": 1e-3}
        self._optimizers = [kind(m.parameters(), lr=0.01, **options) for m in self._twins.both()]

    def _one_parameter(self):
        """As an attribute of its module, in whichever of the models this rank holds it."""
        name = self._chance.choice([name for name, _ in self._twins.reference.named_parameters()])
        owner, _, attribute = name.rpartition(".")
        owners = (
            m
            for m in self._twins.both()
            if name in dict(m.named_parameters(remove_duplicate=False))
        )
        return [getattr(model.get_submodule(owner), attribute) for model in owners]

    def _backward(self):
        batch = self._batch()
        expected = next_token(self._twins.reference, batch)
        expected.backward()
        loss = self._twins.step(own_slice(batch, self._mesh))
        if loss is not None:
            close(loss, expected.detach().float())

    def step(self):
        self._backward()
        self._twins.check_gradients(**TOLERANCES)
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def accumulate(self):
        is_deferred = self._mode == "shard" and self._chance.random() < 0.5
        with sw.no_sync(self._twins.model) if is_deferred else contextlib.nullcontext():
            self._backward()
        self._chance.choice([self._backward, self.drop_gradients, self.clip])()

    def drop_gradients(self):
        to_none = self._chance.random() < 0.7
        for model in self._twins.both():
            model.zero_grad(set_to_none=to_none)

    def clip(self):
        ours, theirs = self._twins.both()
        if self._is_pipelined or self._chance.random() < 0.5:
            norm = sw.clip_grad_norm_(ours, 0.2)
            close(float(norm), float(sw.clip_grad_norm_(theirs, 0.2)), **TOLERANCES)
        else:
            norms = (nn.utils.clip_grad_norm_(m.parameters(), 0.2).item() for m in (ours, theirs))
            close(*norms, **TOLERANCES)

    def evaluate(self):
        batch = self._batch()
        with torch.no_grad():
            expected = next_token(self._twins.reference, batch)
            if self._mode == "shard":
                close(next_token(self._twins.model, batch), expected, **TOLERANCES)
            else:
                close(self._twins.step.evaluate(own_slice(batch, self._mesh)), expected.float())

    def edit(self):
        seed = self._chance.randrange(100)

        def noise(like):
            return torch.randn(like.shape, generator=draw(seed), dtype=like.dtype) / 10

        edit = self._chance.choice(
            [
                lambda p: p.data.clamp_(-0.3, 0.3),
                lambda p: p.detach().add_(noise(p)),
                lambda p: p.data.view(-1)[::2].mul_(0.5),
                lambda p: setattr(p, "data", p.data - p.data.mean() + noise(p)),
                lambda p: nn.init.uniform_(p, generator=draw(seed)),
                lambda p: p.grad is None or p.grad.mul_(noise(p)),
                lambda p: setattr(p, "grad", None),
            ]
        )
        for parameter in self._one_parameter():
            edit(parameter)

    def freeze(self):
        number, is_trained = self._chance.randrange(2), self._chance.random() < 0.4
        for model in self._twins.both():
            model.layers[number].requires_grad_(is_trained)

    def load(self):
        state = {name: value * 0.9 for name, value in self._twins.reference.state_dict().items()}
        self._twins.model.load_state_dict(copy.deepcopy(state), assign=self._chance.random() < 0.5)
        self._twins.reference.load_state_dict(state)

    def merge(self):
        for model in () if self._is_pipelined else self._twins.both():
            for layer in (module for module in model.modules() if isinstance(module, LoraLayer)):
                layer.unmerge() if layer.merged else layer.merge()

    def replace_a_layer(self):
        if not self._is_pipelined:
            seed = self._chance.randrange(100)
            for model in self._twins.both():
                torch.manual_seed(seed)
                model.layers[1].down = nn.Linear(*model.layers[1].down.weight.shape[::-1]).double()
            self._new_optimizers()

    def change_python_state(self):
        value = self._chance.uniform(0.5, 2)
        change = self._chance.choice(
            [
                lambda model: model.settings.update(temperature=value),
                lambda model: model.train(not model.training),
                lambda model: model.shift.fill_(value),
                lambda model: model.layers[0].register_forward_hook(lambda _, x, y: y * value),
            ]
        )
        for model in self._twins.both():
            change(model)

    def _check(self):
        self._twins.check_state(**TOLERANCES)
        self._twins.check_gradients(**TOLERANCES)


def play(seed, layout):
    warnings.filterwarnings("ignore", ".*(runs eagerly|captured 12 times|still does)")
    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_grouped_mm", grouped_product, "CPU")
        _play(seed, layout)


def _play(seed, layout):
    chance = random.Random(seed)
    session = Session(chance, layout)
    names = [name for name in vars(Session) if name[0] != "_"] + ["step"] * 2
    done = []
    for name in [*chance.choices(names, k=ACTIONS_EACH), "step"]:
        done.append(name)
        try:
            getattr(session, name)()
            session._check()
        except Exception as error:
            error.add_note(f"In {layout} under {session._mode}, after {done}")
            raise


@pytest.mark.exhaustive_unless(seed=[0, 2, 3, 5, 8])
@pytest.mark.parametrize("seed", range(FIRST, END))
def test_any_sequence_of_actions_gives_the_one_process_result(seed, monkeypatch):
    layout = LAYOUTS[seed % len(LAYOUTS)]
    monkeypatch.setattr(ranks, "backend", "strict" if seed % 3 == 2 else "gloo")
    size = math.prod(ranks for axis, ranks in layout.items() if axis != "expert")
    ranks.run(size, play, seed=seed, layout=layout)
