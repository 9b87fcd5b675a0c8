"""Tiny configurations of published architectures, with random weights, by name.

A library is imported only when one of its cases is built.
"""

from . import diffusers_models, handwritten, speech, text, timm_models, vision, vision_language
from .case import Case

_MODULES = {
    "transformers": (text, vision_language, speech, vision),
    "timm": (timm_models,),
    "diffusers": (diffusers_models,),
    "torch": (handwritten,),
}
CASES = {
    name: Case(library, recipe)
    for library, modules in _MODULES.items()
    for module in modules
    for name, recipe in module.RECIPES.items()
}
_CONVOLUTIONAL = ("convnext", "resnet", "efficientnet", "nfnet", "byobnet", "unet", "vae")
# Those that are made of attention and MLPs, with no experts and no recurrence.
DENSE_TRANSFORMERS = [
    name for name in CASES if name not in text.NOT_DENSE and not name.endswith(_CONVOLUTIONAL)
]
