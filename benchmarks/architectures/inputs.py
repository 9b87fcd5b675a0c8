"""Micro-batches that several families of models share."""

import torch

from .case import ROWS

VOCABULARY, LENGTH, CLASSES, IMAGE_SIZE = 64, 12, 5, 16
PAD, BOS, EOS, IMAGE, VISION_START, VISION_END, VIDEO, FIRST_WORD = range(8)
IGNORED = -100
# How many positions at the end of each row are padding, for one micro-batch after another.
_PADDING = [(0, 3), (1, 4), (5, 0), (2, 1), (4, 2), (0, 1), (3, 5), (2, 0)]


def padding_mask(number, length=LENGTH, stride=1):
    """Ones, then zeros. `stride` is how many positions go to one token."""
    kept = length - stride * torch.tensor(_PADDING[number % len(_PADDING)])
    return (torch.arange(length) < kept[:, None]).long()


def words(*shape):
    return torch.randint(FIRST_WORD, VOCABULARY, shape)


def padded_text(number, length=LENGTH):
    mask = padding_mask(number, length)
    return {"input_ids": words(ROWS, length).masked_fill(mask == 0, PAD), "attention_mask": mask}


def next_tokens(number, length=LENGTH):
    batch = padded_text(number, length)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)}


def target_text(number, length=8):
    """Labels for a decoder or for CTC, padded otherwise than the input is."""
    return words(ROWS, length).masked_fill(padding_mask(number + 1, length) == 0, IGNORED)


def classes():
    return torch.randint(CLASSES, (ROWS,))


def pixels(count=ROWS, size=IMAGE_SIZE):
    return torch.randn(count, 3, size, size)
