"""Models from transformers that classify, segment or embed images."""

import torch

from .case import ROWS, Recipe
from .configs import classifier_maker, model_maker, part
from .inputs import CLASSES, EOS, IMAGE_SIZE, classes, padded_text, pixels

_UNLABELLED = 255


def _classified(_):
    return {"pixel_values": pixels(), "labels": classes()}


def _segmented(number):
    labels = torch.randint(CLASSES, (ROWS, IMAGE_SIZE, IMAGE_SIZE))
    labels[:, : 1 + number % 4] = _UNLABELLED
    return {"pixel_values": pixels(), "labels": labels}


def _partly_hidden(_):
    """The noise picks the patches to hide, which the model would otherwise draw."""
    return {"pixel_values": pixels(), "noise": torch.rand(ROWS, (IMAGE_SIZE // 4) ** 2)}


def _captioned(number):
    batch = padded_text(number)
    batch["input_ids"].scatter_(1, batch["attention_mask"].sum(1, keepdim=True) - 1, EOS)
    return batch | {"pixel_values": pixels(), "return_loss": True}


def _classifier(model_type, **changes):
    maker = classifier_maker("AutoModelForImageClassification", model_type, **changes)
    return Recipe(maker, _classified)


def _contrastive(model_type):
    towers = {f"{side}_config": part(f"{model_type}_{side}_model") for side in ("text", "vision")}
    return Recipe(model_maker("AutoModel", model_type, **towers), _captioned)


_STAGES = {"depths": [1, 1], "hidden_sizes": [16, 32]}
_WINDOWS = {"embed_dim": 16, "depths": [2, 1], "num_heads": [2, 4], "window_size": 2}

RECIPES = {
    "vit": _classifier("vit"),
    "beit": _classifier("beit", use_relative_position_bias=True),
    "dinov2": _classifier("dinov2"),
    "swin": _classifier("swin", **_WINDOWS),
    "convnext": _classifier("convnext", num_stages=2, **_STAGES),
    "resnet": _classifier("resnet", **_STAGES),
    "vit-mae": Recipe(
        model_maker(
            "ViTMAEForPreTraining",
            "vit_mae",
            decoder_hidden_size=16,
            decoder_intermediate_size=24,
            decoder_num_attention_heads=2,
            decoder_num_hidden_layers=1,
        ),
        _partly_hidden,
    ),
    "segformer": Recipe(
        classifier_maker(
            "AutoModelForSemanticSegmentation",
            "segformer",
            num_encoder_blocks=2,
            num_attention_heads=[1, 2],
            sr_ratios=[2, 1],
            decoder_hidden_size=16,
            **_STAGES,
        ),
        _segmented,
    ),
    "clip": _contrastive("clip"),
    "siglip": _contrastive("siglip"),
}
