"""A causal attention mask becomes a flag, one that blocks nothing goes, and every other stays."""

import internals
import models
import pytest
import torch
from ranks import on_ranks, rank
from reference import Twins, close
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import shardweave as sw
from shardweave import _torch
from shardweave.capture import masks


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 24)

    def forward(self, x, mask):
        heads = self.project(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, attn_mask=mask)
        return x + attended.transpose(1, 2).flatten(2)


class Masked(nn.Module):
    def __init__(self, make_mask):
        super().__init__()
        self.make_mask = make_mask
        self.layers = nn.ModuleList(Attention() for _ in range(2))

    def forward(self, x):
        positions = torch.arange(x.shape[1])
        mask = self.make_mask(positions[:, None] - positions, x)
        for layer in self.layers:
            x = layer(x, mask)
        return x


def sequences(length):
    return torch.randn(4, length, 8, generator=models.draw(length))


def window(back, _):
    return (back >= 0) & (back < 8)


def is_masked(step):
    """Whether the attention of the latest step, forward and backward, read a mask."""
    nodes = internals.graph_of(step).nodes
    (answer,) = {bool(n.named_arguments().get("attn_mask")) for n in nodes if "attention" in n.name}
    return answer


@pytest.mark.parametrize("compile", [False, True])
@on_ranks(2)
def test_a_decoder_without_a_cache_runs_unmasked_at_every_length(compile):
    model, loss_fn, batch_of = models.decoder(1)
    model.config.use_cache = False
    twins = Twins("parallelize", model, loss_fn, batch_of(4), compile=compile)
    for length in (6,) if compile else (6, 9, 3, 20):
        twins.check(dict.fromkeys(["input_ids", "labels"], models.tokens(4, length=length)))
        assert not is_masked(twins.step)
    assert internals.captures(twins.step) <= 2


@on_ranks(2)
def test_a_window_is_causal_only_up_to_its_length():
    twins = Twins("parallelize", Masked(window), models.mean_square, sequences(5))
    for length in (5, 7, 8, 9, 12):
        twins.check(sequences(length))
        assert is_masked(twins.step) == (length > 8)


@on_ranks(2)
def test_a_pipeline_mixes_micro_batches_with_and_without_the_mask():
    mesh = sw.init(pipeline=2, device="cpu")
    twins = Twins("parallelize", Masked(window), models.mean_square, sequences(5), mesh)
    parts = [sequences(length) for length in (5, 12, 7)]
    expected = sum(models.mean_square(twins.reference, part) for part in parts) / len(parts)
    expected.backward()
    close(twins.step(microbatches=parts), expected.detach())
    twins.check_gradients()


MASKS = {
    "causal": lambda back, x: back >= 0,
    "causal, additive": lambda back, x: (back < 0) * torch.finfo(x.dtype).min,
    "causal for the example's values": lambda back, x: (back >= 0) | (x[:, None, :, :1] > 4),
    "causal in one head": lambda back, x: back >= -torch.arange(2).view(1, 2, 1, 1),
    "with a slope": lambda back, x: (-0.5 * back).masked_fill(back < 0, -torch.inf),
    "discouraging the future": lambda back, x: (back < 0) * -3.0,
    "one value for all": lambda back, x: torch.full((1, 1), 0.5),
    "blocking nothing": lambda back, x: torch.zeros(1, 1),
    "a triangle": lambda back, x: torch.ones(5, 5, dtype=torch.bool).tril()[None, None],
    "a wider triangle": lambda back, x: torch.ones(5, 5, dtype=torch.bool).tril(1),
    "causal, then turned": lambda back, x: (back >= 0).T,
    "its last row for all": lambda back, x: (back >= 1)[4:].expand(5, 5),
    "causal but for its last row": lambda back, x: (back >= 0) & (back < 4),
}


@pytest.mark.parametrize("name", MASKS)
@on_ranks(2)
def test_only_a_mask_that_is_always_causal_is_dropped(name):
    batch = sequences(5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(masks, "_BAND_ELEMENTS", 10)  # Two rows at a time.
        twins = Twins("parallelize", Masked(MASKS[name]), models.mean_square, batch)
    batch[:, 0, 0] = 5
    twins.check()
    dropped = ("causal", "causal, additive", "blocking nothing", "a triangle")
    assert is_masked(twins.step) == (name not in dropped)


@pytest.mark.parametrize("family", [models.decoder, models.encoder])
@on_ranks(2)
def test_a_mask_from_the_batch_is_dropped_while_it_is_all_ones(family):
    model, loss_fn, batch_of = family()
    ones = batch_of(4) | {"attention_mask": torch.ones(4, 6, dtype=torch.long)}
    twins = Twins("parallelize", model, loss_fn, ones)
    padded = ones | {"attention_mask": ones["attention_mask"].clone()}
    padded["attention_mask"][-1, 4:] = 0  # On one rank only.
    for batch in (ones, padded, ones):
        twins.check(batch)
        assert is_masked(twins.step) == (batch is padded and rank() == 1)


@pytest.mark.parametrize("checkpointing", [False, True])
@on_ranks(1)
def test_keys_and_values_are_not_repeated_for_each_query_head(checkpointing):
    model, loss_fn, batch_of = models.decoder(1, use_cache=False)
    if checkpointing:
        model.gradient_checkpointing_enable()
    twins = Twins("parallelize", model, loss_fn, batch_of(2))
    twins.check()
    nodes = [n for n in internals.graph_of(twins.step).nodes if "attention" in n.name]
    assert {
        (n.named_arguments()["query"].meta.shape[1], n.named_arguments()["key"].meta.shape[1])
        for n in nodes
    } == {(4, 2)}


class Nested(Masked):
    def forward(self, x):
        def inner(x):
            return checkpoint(Masked.forward, self, x, use_reentrant=False)

        return checkpoint(inner, x.detach().requires_grad_(), use_reentrant=True)


@on_ranks(1)
def test_a_mask_stays_where_a_nested_backward_recomputes_it():
    twins = Twins("parallelize", Nested(MASKS["causal"]), models.mean_square, sequences(5))
    twins.check()


@on_ranks(1)
def test_checking_a_mask_takes_no_square_of_memory():
    model, loss_fn, _ = models.decoder(1, use_cache=False)
    length, peaks, check = 2048, [], masks.pattern_of

    def measured(*arguments):
        peaks.append(_torch.peak_cpu_bytes(lambda: check(*arguments)))
        return check(*arguments)

    batch = dict.fromkeys(["input_ids", "labels"], models.tokens(1, length=length))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(masks, "_BAND_ELEMENTS", 32 * length)
        patch.setattr(masks, "pattern_of", measured)
        assert not is_masked(Twins("parallelize", model, loss_fn, batch).step)
    assert max(peaks) < length**2 / 4
