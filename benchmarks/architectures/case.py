"""What a case is, and how it is built."""

import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import torch

MICROBATCHES = 4  # In a step, over all data ranks.
ROWS = 2  # In a micro-batch.


def own_loss(model, batch):
    return model(**batch).loss


class Recipe(NamedTuple):
    """Both makers draw from torch's own generator, which `Case.build` seeds."""

    make_model: Callable
    make_microbatch: Callable  # Takes the micro-batch's number, counted through all steps.
    loss_fn: Callable = own_loss


class Case(NamedTuple):
    library: str
    recipe: Recipe

    @property
    def is_installed(self):
        return importlib.util.find_spec(self.library) is not None

    def build(self):
        """`(model, loss_fn, microbatches)`, the same in every process."""
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            model = self.recipe.make_model().train()
            # Many models start with a gate or a projection at zero, which hides the gradients
            # of all that comes before it.
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
        return model, self.recipe.loss_fn, self.microbatches

    def microbatches(self, seed):
        """The micro-batches of one step, for all data ranks together."""
        numbers = range(seed * MICROBATCHES, (seed + 1) * MICROBATCHES)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1 + seed)
            return [self.recipe.make_microbatch(number) for number in numbers]
