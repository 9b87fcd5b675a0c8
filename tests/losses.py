"""Losses as users write them, each of a `Pair` of small language models and a batch of `scored`."""

import torch
from models import Language, draw, tokens
from torch import nn
from torch.nn import functional

import shardweave as sw

VOCABULARY = 101


class Pair(nn.Module):
    """A model, and a frozen one to learn from or to stay near."""

    def __init__(self, vocabulary=VOCABULARY, width=8):
        super().__init__()
        self.student = Language(1, width, vocabulary)
        self.teacher = Language(1, width, vocabulary, tied=False).requires_grad_(False)
        self.teacher.head.bias = nn.Parameter(torch.randn(vocabulary), requires_grad=False)

    def forward(self, ids):
        return self.student(ids)


def scored(rows, seed=0, length=40, vocabulary=VOCABULARY):
    """The first half of each row is a prompt."""
    ids = tokens(rows, seed, length, vocabulary)
    mask = torch.arange(length) >= length // 2 + torch.randint(3, (rows, 1), generator=draw(seed))
    return {"ids": ids, "mask": mask, "labels": ids.where(mask, -100)}


def as_scalar(loss_fn):
    def scalar(model, batch):
        result = loss_fn(model, batch)
        return result.loss if isinstance(result, sw.Result) else result

    return scalar


def _shifted(logits, batch, **options):
    labels = batch["labels"][:, 1:].flatten()
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels, **options)


def cross_entropy(model, batch):
    return _shifted(model(batch["ids"]), batch)


def classes_second(model, batch):
    return functional.cross_entropy(model(batch["ids"]).transpose(1, 2), batch["labels"])


def class_weights(model, batch):
    logits = model(batch["ids"])
    return _shifted(logits, batch, weight=torch.linspace(1, 2, logits.shape[-1]))


def capped(model, batch):
    return _shifted(torch.tanh(model(batch["ids"]) / 3) * 3, batch)


def smoothed(model, batch):
    return _shifted(model(batch["ids"]), batch, label_smoothing=0.1)


def masked_afterwards(model, batch):
    logits, mask = model(batch["ids"]), batch["mask"]
    losses = functional.cross_entropy(
        logits.flatten(0, 1), batch["ids"].flatten(), reduction="none"
    )
    return (losses.view_as(mask) * mask).sum(), mask.sum()


def selected_by_a_mask(model, batch):
    mask = batch["mask"][:, 1:]
    return functional.cross_entropy(model(batch["ids"])[:, :-1][mask], batch["ids"][:, 1:][mask])


def picked_by_index(model, batch):
    logs = model(batch["ids"]).flatten(0, 1).log_softmax(-1)
    return -logs[torch.arange(len(logs)), batch["ids"].flatten() - 50].mean()


def z_loss(model, batch):
    logits = model(batch["ids"])
    return _shifted(logits, batch) + 0.1 * logits.logsumexp(-1).square().mean()


def with_accuracy(model, batch):
    logits = model(batch["ids"])
    is_right = (logits.argmax(-1)[:, :-1] == batch["ids"][:, :-1]) & batch["mask"][:, 1:]
    metrics = {"accuracy": (is_right.sum(), batch["mask"].sum())}
    return sw.Result(_shifted(logits, batch), metrics=metrics)


def distillation(model, batch):
    ours, theirs = (each(batch["ids"]) / 2 for each in (model.student, model.teacher))
    divergence = functional.kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="batchmean")
    return divergence + _shifted(ours, batch)


def matching_logits(model, batch):
    return functional.mse_loss(model.student(batch["ids"]), model.teacher(batch["ids"]))


def _log_probabilities(logits, batch):
    picked = logits[:, :-1].log_softmax(-1).gather(2, batch["ids"][:, 1:, None]).squeeze(2)
    return (picked * batch["mask"][:, 1:]).sum(1)


def preferences(model, batch):
    ours, theirs = (
        _log_probabilities(each(batch["ids"]), batch) for each in (model.student, model.teacher)
    )
    chosen, rejected = (ours - theirs).view(-1, 2).unbind(1)
    return -functional.logsigmoid(0.01 * (chosen - rejected)).mean()


def two_halves(model, batch):
    first, second = model(batch["ids"]).chunk(2)
    loss = _shifted(first, {"labels": batch["labels"][: len(first)]})
    return loss + second.softmax(-1).square().sum() / 10


def clipped_ratios(model, batch):
    """As in PPO and GRPO."""
    logs = model(batch["ids"]).log_softmax(-1).gather(2, batch["ids"][..., None]).squeeze(2)
    ratios, advantages = (logs + 2).exp(), torch.linspace(-1, 1, len(logs))[:, None]
    gains = torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
    return -(gains * batch["mask"]).sum() / batch["mask"].sum()


def scaled_in_place(model, batch):
    logits = model(batch["ids"])
    logits /= 0.7
    return _shifted(logits, batch)


def head_by_einsum(model, batch):
    hidden = model.student.layers[0](model.student.embed(batch["ids"]))
    return _shifted(torch.einsum("btd,vd->btv", hidden, model.student.head.weight), batch)


def some_soft_targets(model, batch):
    """As in distillation from a teacher's stored top few."""
    classes = (batch["ids"][..., None] + torch.arange(3)) % VOCABULARY
    logs = model(batch["ids"]).log_softmax(-1).gather(2, classes)
    return -((logs * torch.tensor([0.6, 0.3, 0.1])).sum(2) * batch["mask"]).mean()


SUMS_OVER_TOKENS = [
    cross_entropy,
    classes_second,
    class_weights,
    capped,
    smoothed,
    masked_afterwards,
    selected_by_a_mask,
    picked_by_index,
    z_loss,
    with_accuracy,
    distillation,
    matching_logits,
    two_halves,
    clipped_ratios,
    scaled_in_place,
    head_by_einsum,
    some_soft_targets,
]
LOSSES = [*SUMS_OVER_TOKENS, preferences]
