"""Language models from transformers that read images, on batches with any number of them."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from .case import Recipe
from .configs import WIDTH, model_maker, part
from .inputs import (
    IGNORED,
    IMAGE,
    IMAGE_SIZE,
    PAD,
    VIDEO,
    VISION_END,
    VISION_START,
    padding_mask,
    pixels,
    words,
)
from .text import SLIDING

# The images in each row, for one micro-batch after another. Dealt to two ranks, the first step has
# a micro-batch without images, and the second a rank without any.
_IMAGES = [(1, 1), (1, 0), (2, 1), (0, 0), (0, 0), (0, 0), (0, 1), (1, 2)]
_PATCH = 4
_PROMPT = 2  # Words between the images and the answer.


class Image(NamedTuple):
    tokens: list[int]  # What stands for it in the text.
    inputs: dict[str, torch.Tensor]


class Processor(NamedTuple):
    """How a family of models wants its images."""

    image: Callable  # Takes a running number, by which sizes vary, and gives an `Image`.
    collate: Callable  # Joins the inputs of each row's images.
    token_types: Callable = lambda batch: {}

    def __call__(self, number):
        sizes = itertools.count(number)
        counts = _IMAGES[number % len(_IMAGES)]
        rows = [[self.image(next(sizes)) for _ in range(count)] for count in counts]
        batch = _conversation(number, rows)
        batch |= self.token_types(batch)
        if any(counts):
            batch |= self.collate([[image.inputs for image in row] for row in rows])
        return batch


def _conversation(number, rows):
    """Each row has a word, its images, a prompt and an answer. Only the answer is trained on."""
    placeholders = [[token for image in row for token in image.tokens] for row in rows]
    mask = padding_mask(number, max(map(len, placeholders)) + 12)
    ids = words(*mask.shape).masked_fill(mask == 0, PAD)
    labels = ids.masked_fill(mask == 0, IGNORED)
    for row, tokens in enumerate(placeholders):
        ids[row, 1 : 1 + len(tokens)] = torch.tensor(tokens, dtype=torch.long)
        labels[row, : 1 + len(tokens) + _PROMPT] = IGNORED
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def _square_image(tokens, _):
    return Image([IMAGE] * tokens, {"pixel_values": pixels(1)})


def _patch_sequence(number):
    """Qwen's: any grid of patches, two frames deep, with one token for every four."""
    height, width = [(2, 4), (4, 4), (6, 2)][number % 3]
    inputs = {
        "pixel_values": torch.randn(height * width, 3 * 2 * _PATCH**2),
        "image_grid_thw": torch.tensor([[1, height, width]]),
    }
    return Image([VISION_START, *[IMAGE] * (height * width // 4), VISION_END], inputs)


_TILINGS = [(8, 16), (16, 8), (16, 16)]


def _tiled_image(number):
    """LLaVA-NeXT's: an overview and tiles of four patches each, with a token to end each row."""
    height, width = _TILINGS[number % 3]
    tiles, rows = 1 + height * width // 64, height // _PATCH
    inputs = {"pixel_values": pixels(tiles, 8), "image_sizes": torch.tensor([[height, width]])}
    return Image([IMAGE] * (4 * tiles + rows), inputs)


def _cropped_image(number):
    """Pixtral's: any size within the canvas, with one token for every four patches."""
    height, width = _TILINGS[number % 3]
    inputs = {"pixel_values": pixels(1), "image_sizes": torch.tensor([[height, width]])}
    return Image([IMAGE] * (height * width // 64), inputs)


def _masked_image(number):
    """Idefics': any size within the canvas, with a mask, and always four tokens."""
    height, width = _TILINGS[number % 3]
    mask = torch.zeros(1, IMAGE_SIZE, IMAGE_SIZE, dtype=torch.bool)
    mask[:, :height, :width] = True
    return Image([IMAGE] * 4, {"pixel_values": pixels(1) * mask, "pixel_attention_mask": mask})


def _concatenated(rows):
    images = [image for row in rows for image in row]
    return {name: torch.cat([image[name] for image in images]) for name in images[0]}


def _padded_by_row(rows):
    """Rows with fewer images are filled with blank ones."""
    counts = [len(row) for row in rows]
    return {
        name: pad_sequence(list(tensor.split(counts)), batch_first=True)
        for name, tensor in _concatenated(rows).items()
    }


def _padded_by_image(rows):
    """Images with fewer tiles are filled with blank ones."""
    tiles = [image["pixel_values"] for row in rows for image in row]
    return _concatenated(rows) | {"pixel_values": pad_sequence(tiles, batch_first=True)}


def _marks_images(name, batch):
    return {name: (batch["input_ids"] == IMAGE).long()}


def _marks_answers(batch):
    return {"token_type_ids": (batch["labels"] != IGNORED).long()}


def _squares(tokens, *token_types):
    return Processor(functools.partial(_square_image, tokens), _concatenated, *token_types)


def _model(model_type, processor, text, vision, **changes):
    parts = {"text_config": text, "vision_config": vision, "image_token_id": IMAGE}
    maker = model_maker("AutoModelForImageTextToText", model_type, **parts | changes)
    return Recipe(maker, processor)


def _qwen(model_type, **vision):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    marks = functools.partial(_marks_images, "mm_token_type_ids")
    return _model(
        model_type,
        Processor(_patch_sequence, _concatenated, marks),
        part(f"{model_type}_text", rope_parameters=rope),
        {"depth": 2, "hidden_size": WIDTH, "num_heads": 4, "patch_size": _PATCH} | vision,
        video_token_id=VIDEO,
        vision_start_token_id=VISION_START,
        vision_end_token_id=VISION_END,
    )


def _idefics(model_type):
    processor = Processor(_masked_image, _padded_by_row)
    return _model(model_type, processor, part("llama"), part(f"{model_type}_vision"))


_SIGLIP = part("siglip_vision_model", vision_use_head=False)
_MERGED = {"intermediate_size": 48, "out_hidden_size": WIDTH}

RECIPES = {
    "llava": _model("llava", _squares(16), part("llama"), part("clip_vision_model")),
    "llava-next": _model(
        "llava_next",
        Processor(_tiled_image, _padded_by_image),
        part("llama"),
        part("clip_vision_model", image_size=8),
        image_grid_pinpoints=[list(tiling) for tiling in _TILINGS],
    ),
    "gemma3": _model(
        "gemma3",
        _squares(4, functools.partial(_marks_images, "token_type_ids")),
        part("gemma3_text", **SLIDING),
        _SIGLIP,
        mm_tokens_per_image=4,
    ),
    "paligemma": _model(
        "paligemma",
        _squares(16, _marks_answers),
        part("gemma"),
        _SIGLIP,
        projection_dim=WIDTH,
    ),
    "qwen2-vl": _qwen("qwen2_vl", embed_dim=WIDTH),
    "qwen2.5-vl": _qwen("qwen2_5_vl", window_size=16, fullatt_block_indexes=[1], **_MERGED),
    "qwen3-vl": _qwen(
        "qwen3_vl", num_position_embeddings=16, deepstack_visual_indexes=[0], **_MERGED
    ),
    "idefics3": _idefics("idefics3"),
    "smolvlm": _idefics("smolvlm"),
    "mistral3": _model(
        "mistral3", Processor(_cropped_image, _concatenated), part("mistral"), part("pixtral")
    ),
    "internvl": _model("internvl", _squares(4), part("qwen2"), part("internvl_vision")),
}
