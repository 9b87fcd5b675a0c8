"""Image classifiers from timm."""

from torch.nn import functional

from .case import Recipe
from .inputs import CLASSES, classes, pixels

_SIZE = 32


def _classified(_):
    return {"images": pixels(size=_SIZE), "labels": classes()}


def _cross_entropy(model, batch):
    return functional.cross_entropy(model(batch["images"]), batch["labels"])


def _classifier(name, **changes):
    def make():
        import timm

        return timm.create_model(name, pretrained=False, num_classes=CLASSES, **changes)

    return Recipe(make, _classified, _cross_entropy)


_TRANSFORMER = {"img_size": _SIZE, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
_WINDOWS = {
    "img_size": _SIZE,
    "embed_dim": 16,
    "depths": (2, 1),
    "num_heads": (2, 4),
    "window_size": 4,
    "drop_path_rate": 0.0,
}

RECIPES = {
    "timm-vit": _classifier("vit_tiny_patch16_224", **_TRANSFORMER),
    "timm-eva02": _classifier("eva02_tiny_patch14_224", **_TRANSFORMER),
    "timm-xcit": _classifier("xcit_nano_12_p8_224", cls_attn_layers=1, **_TRANSFORMER),
    "timm-swinv2": _classifier("swinv2_tiny_window8_256", **_WINDOWS),
    "timm-cait": _classifier("cait_xxs24_224", depth_token_only=1, **_TRANSFORMER),
    "timm-convnext": _classifier("convnextv2_atto", depths=(1, 1, 1, 1), dims=(8, 16, 16, 32)),
    "timm-resnet": _classifier("resnet10t", channels=(8, 8, 16, 16), output_stride=8),
    "timm-efficientnet": _classifier("test_efficientnet", output_stride=8),
    "timm-nfnet": _classifier("test_nfnet"),
    "timm-byobnet": _classifier("test_byobnet", output_stride=8),
}
