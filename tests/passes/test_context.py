"""Context parallelism gives the result of one process, for any attention and with any other axis."""

import math
from collections import Counter

import losses
import models
import pytest
import torch
from models import VOCABULARY, Language, decoder, next_token, own_loss, tokens
from ranks import on_ranks, rank
from reference import Twins, close, notes_of, sgd, share_of_arithmetic, whole
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import shardweave as sw
from shardweave.errors import RankError, ShardweaveWarning, UsageError
from shardweave.passes import chunks

LENGTH = 13  # No number of ranks divides it, and no other size is equal to it.


def text(rows=2, length=LENGTH):
    ids = tokens(rows, length, length)
    return {"input_ids": ids, "labels": ids}


def padded(rows=2, length=LENGTH):
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[0, length // 3 :] = mask[1, :2] = 0
    batch = text(rows, length)
    return batch | {"attention_mask": mask, "labels": batch["labels"].masked_fill(mask == 0, -100)}


def packed(rows=2, length=LENGTH):
    """Documents cross the cuts between ranks."""
    positions = torch.stack([torch.arange(length) % (5 + row) for row in range(rows)])
    return text(rows, length) | {"position_ids": positions, "use_cache": False}


def twins_of(model, batch, loss_fn=own_loss, layout=None, **options):
    mesh = sw.init(device="cpu", **layout or {"context": -1, "shard": 1})
    return Twins("parallelize", model, loss_fn, batch, mesh, **options)


def llama(**changes):
    return decoder(2, **changes)[0]


def windowed():
    from transformers import MistralConfig, MistralForCausalLM

    sizes = llama().config.to_diff_dict()
    del sizes["model_type"]
    return MistralForCausalLM(MistralConfig(**sizes, sliding_window=4))


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
BY_HEADS, BY_QUERIES = "swaps tokens for heads", "gathers keys and values"
BALANCED = f"{BY_QUERIES}, and swaps queries to even out the work"
ATTENTIONS = {
    "causal": (llama, text, BY_HEADS),
    "one head of keys": (lambda: llama(num_key_value_heads=1), text, BALANCED),
    "padded": (llama, padded, BY_QUERIES),
    "packed": (llama, packed, BY_QUERIES),
    "sliding": (windowed, text, BY_QUERIES),
    "yarn": (lambda: llama(rope_parameters=YARN | {"rope_theta": 1e4}), text, BY_HEADS),
    "learnt positions": (lambda: models.gpt2()[0], text, BY_HEADS),
    "bidirectional": (lambda: models.encoder()[0], text, BY_HEADS),
    "bidirectional and padded": (lambda: models.encoder()[0], padded, BY_QUERIES),
    "not fused": (lambda: llama(attn_implementation="eager"), padded, None),
    "across sequences": (
        lambda: models.encoder_decoder(2)[0],
        lambda: text() | {"labels": tokens(2, 0, 9)},
        None,
    ),
}


@pytest.mark.exhaustive_unless(
    both_backends="gloo", kind=["causal", "padded", "sliding", "bidirectional", "not fused"]
)
@pytest.mark.exhaustive_unless(both_backends="strict", kind=["one head of keys", "packed"])
@pytest.mark.usefixtures("both_backends")
@pytest.mark.parametrize("kind", ATTENTIONS)
@on_ranks(2)
def test_each_of_two_ranks_does_about_half(kind):
    model, batch, way = ATTENTIONS[kind]
    twins = twins_of(model(), batch())
    twins.train(sgd, steps=2)
    assert 0.4 < share_of_arithmetic(twins) < 0.6
    assert not notes_of(twins, "runs whole")
    assert way is None or way in notes_of(twins, "context split").values()


@pytest.mark.exhaustive_unless(both_backends="strict", kind="causal")
@pytest.mark.usefixtures("both_backends")
@pytest.mark.parametrize("kind", ["causal", "padded", "bidirectional"])
@pytest.mark.parametrize("ranks", [3, 4])
@on_ranks(lambda case: case["ranks"])
def test_more_ranks_than_heads_of_keys(kind, ranks):
    model, batch, _ = ATTENTIONS[kind]
    twins = twins_of(model(), batch())
    twins.check()
    assert share_of_arithmetic(twins) < 1.4 / ranks


class Largest(TorchDispatchMode):
    """The most values in any activation that an operator makes. An audit's tensors are fake."""

    values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.dtype != torch.uint8 and not function.is_view:
            self.values = max(self.values, result.numel())
        return result


@pytest.mark.exhaustive_unless(kind=["causal", "packed"])
@pytest.mark.parametrize("kind", ["causal", "one head of keys", "padded", "packed", "sliding"])
@on_ranks(2)
def test_no_rank_has_more_of_a_mask_than_its_own_rows(kind):
    length, (model, batch, way) = 200, ATTENTIONS[kind]
    twins = twins_of(model(), batch(length=length))
    with Largest() as largest:
        twins.step(twins.batch)
    own_logits, own_rows = 2 * length * VOCABULARY // 2, 2 * length * length // 2
    assert largest.values == (own_rows if way == BY_QUERIES else own_logits)


def shifted_logits(model, batch):
    logits = model(batch)[:, :-1]
    return functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def two_ahead(model, batch):
    logits = model(batch)[:, 1:-2].transpose(1, 2)
    return functional.cross_entropy(logits, batch[:, 3:], reduction="sum"), batch[:, 3:].numel()


@pytest.mark.parametrize("loss_fn", [next_token, shifted_logits, two_ahead])
@on_ranks(2)
def test_shifted_labels_move_no_logits(loss_fn):
    twins = twins_of(Language(1), tokens(2, length=LENGTH), loss_fn)
    twins.check()
    assert max(cost.payload_bytes for cost in twins.step.plan.workload.costs["none"].values()) <= 32


@pytest.mark.exhaustive_unless(loss_fn=[losses.with_accuracy, losses.preferences])
@pytest.mark.parametrize("loss_fn", losses.LOSSES, ids=lambda each: each.__name__)
@on_ranks(2)
def test_any_loss_in_chunks(loss_fn):
    smallest, chunks.SMALLEST_LOGITS = chunks.SMALLEST_LOGITS, 1
    try:
        twins = twins_of(losses.Pair(), losses.scored(4), loss_fn)
    finally:
        chunks.SMALLEST_LOGITS = smallest
    # Selecting by a mask gathers the logits, which leaves no loop to make.
    assert bool(notes_of(twins, "chunked loss")) == (loss_fn is not losses.selected_by_a_mask)
    twins.loss_fn = losses.as_scalar(loss_fn)
    twins.check()


@pytest.mark.exhaustive_unless(compile=False, heads=1)
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("heads", [1, 2])
@on_ranks(2)
def test_lengths_that_vary(heads, compile):
    twins = twins_of(decoder(1, num_key_value_heads=heads)[0], text(), compile=compile)
    for length in (9, 12) if compile else (9, 12, 7, 4, 15):
        twins.check(text(2, length))
    if compile:  # Each short length would be compiled anew.
        return
    twins.check_parts([text(1, 11), text(3, 8), text(2, 3)])
    logits = twins.step.predict(lambda model, batch: model(**batch).logits, twins.batch)
    close(logits, twins.reference(**twins.batch).logits.detach())


class Mixing(Language):
    """Between two blocks it mixes tokens in ways that no rule splits."""

    def __init__(self):
        super().__init__(2)
        self.convolution = nn.Conv1d(8, 8, 3, padding=2)

    def forward(self, ids):
        x = self.layers[0](self.embed(ids))
        x = x + self.convolution(x.transpose(1, 2))[..., : x.shape[1]].transpose(1, 2)
        x = x.cumsum(1) / 4 + functional.pad(x[:, 1:] * x[:, :-1], (0, 0, 1, 0)) + x.mean(1, True)
        return self.head(self.layers[1](x))


@on_ranks(2)
def test_other_mixing_runs_whole_and_the_plan_says_so():
    twins = twins_of(Mixing(), tokens(2, length=LENGTH), next_token)
    twins.check()
    assert (
        "convolution: convolution needs all of a sequence"
        in twins.step.plan.summary()["runs whole"]
    )
    assert share_of_arithmetic(twins) < 0.7


@on_ranks(2)
def test_it_warns_if_sequences_are_too_short():
    with pytest.warns(ShardweaveWarning, match="context=2.*100%.*fewer than 3 tokens"):
        twins = twins_of(llama(), text(length=5))
    twins.check()


@pytest.mark.exhaustive_unless(family=models.deepseek)
@pytest.mark.parametrize("family", models.MIXTURES)
@on_ranks(2)
def test_each_rank_routes_its_own_tokens(family):
    twins = twins_of(family()[0], text() | {"output_router_logits": True})
    twins.check()
    assert share_of_arithmetic(twins) < 0.6
    assert not notes_of(twins, "runs whole")
    close(twins.step.evaluate(twins.batch), own_loss(twins.reference, twins.batch).detach())


class ByRank(Language):
    """It sorts its tokens as a mixture of experts does, but what it does to a row depends on its place."""

    def forward(self, ids):
        x = self.layers[0](self.embed(ids))
        order = ids.flatten().sort(stable=True).indices
        rows = x.flatten(0, 1)[order] * torch.arange(len(order))[:, None]
        return self.head(x + torch.zeros_like(rows).index_copy(0, order, rows).view_as(x) / 16)


@on_ranks(2)
def test_a_sort_whose_order_matters_is_of_all_tokens():
    twins_of(ByRank(1), tokens(2, length=LENGTH), next_token).check()


@on_ranks(2)
def test_dropout_draws_one_mask_for_all_ranks():
    """Tensor ranks draw the same masks, and their result is checked against its gradient."""
    found = []
    for axis in ("context", "tensor"):
        torch.manual_seed(0)
        model, mesh = models.gpt2(dropout=0.3, depth=1)[0], sw.init(device="cpu", **{axis: 2})
        step = sw.parallelize(model, own_loss, text(), mesh, compile=False)
        torch.manual_seed(rank())
        found.append([step(text()), *(whole(each.grad) for each in model.parameters())])
    close(*found)


LAYOUTS = [
    {"shard": 2},
    {"replicate": 2},
    {"tensor": 2},
    {"pipeline": 2, "schedule": "1f1b"},
    {"pipeline": 2, "schedule": "zbv"},
    {"pipeline": 2, "tensor": 2, "schedule": "zbv"},
]


@pytest.mark.exhaustive_unless(both_backends="gloo", layout=LAYOUTS[0], heads=1)
@pytest.mark.exhaustive_unless(both_backends="strict", layout=LAYOUTS[2], heads=4)
@pytest.mark.usefixtures("both_backends")
@pytest.mark.parametrize("heads", [1, 4])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@on_ranks(lambda case: 2 * math.prod(n for n in case["layout"].values() if isinstance(n, int)))
def test_with_other_axes_recomputation_and_clipping(layout, heads):
    sizes = {axis: size for axis, size in layout.items() if axis != "schedule"}
    options = {"schedule": layout.get("schedule", "auto"), "microbatches": 2, "recompute": "full"}
    if "pipeline" in sizes:  # By hand, as cuts by measured time would make the shares uneven.
        cuts = (1, 2, 3) if layout["schedule"] == "zbv" else (2,)
        options["split_points"] = [f"model.layers.{index}" for index in cuts]
    model = decoder(4 if "pipeline" in sizes else 2, num_key_value_heads=heads)[0]
    twins = twins_of(model, text(4), layout={"context": 2, **sizes}, **options)
    twins.check()
    expected = nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.1)
    close(sw.clip_grad_norm_(twins.model, 0.1), expected)
    twins.check_gradients()
    assert share_of_arithmetic(twins) < 1.7 / math.prod(twins.mesh.shape)


@pytest.mark.parametrize("heads", [1, 2])
@on_ranks(2)
def test_recomputation_saves_nothing_that_has_been_exchanged(heads):
    def saved(level):
        twins = twins_of(llama(num_key_value_heads=heads), text(length=12), recompute=level)
        twins.check()
        inputs = {
            tensor
            for part, cost in twins.step.plan.workload.costs[level].items()
            for tensor in cost.inputs
            if part.kind != "F" and tensor.producer.task == ("F", 2) and part.segment == 2
        }
        return sum(tensor.nbytes for tensor in inputs)

    assert saved("none") > saved("cheap") > saved("full") == 0


@on_ranks(2)
def test_a_block_has_two_exchanges_each_way_and_stores_half_of_each_weight():
    twins = twins_of(llama(), text())
    structure = twins.step.plan.workload.structure
    kinds = Counter(
        (each.part.kind, each.name.split()[0])
        for each in structure.collectives
        if each.part.segment == 2 and not each.is_replay
    )
    assert kinds == {("F", "all-to-all"): 2, ("B", "all-to-all"): 2}
    assert twins.model.model.layers[0].mlp.up_proj.weight.to_local().shape == (12, 16)
    assert sw.data_rank(twins.mesh) == (0, 1)


@on_ranks(2)
def test_misuse_is_named():
    twins = twins_of(Language(1), tokens(2, length=LENGTH), next_token)
    with pytest.raises(RankError, match=r"Rank 1 got another batch .* context group"):
        twins.step(tokens(2, rank(), LENGTH))
    with pytest.raises(UsageError, match=r"along the context axis\. Use parallelize"):
        sw.shard(Language(1), twins.mesh)
    with pytest.raises(UsageError, match="context 3 does not fit 2 ranks"):
        sw.init(context=3, device="cpu")
