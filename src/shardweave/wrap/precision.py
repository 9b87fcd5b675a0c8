"""The dtypes in which parameters compute and gradients are reduced."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from shardweave.errors import UsageError


@dataclass(frozen=True)
class Precision:
    """The dtype in which parameters compute (`param`), and that of gradient reduction (`reduce`).

    Parameters are always stored in their own dtype, which is also what None stands for.
    `overrides` maps module names, globs or classes to the precision of those modules.
    """

    param: torch.dtype | None = None
    reduce: torch.dtype | None = None
    overrides: Mapping[str | type[nn.Module], "Precision"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for dtype in (self.param, self.reduce):
            if dtype is not None and not (
                isinstance(dtype, torch.dtype) and dtype.is_floating_point
            ):
                raise UsageError(f"Precision got {dtype!r}. Use a dtype such as torch.bfloat16.")
        if not all(isinstance(value, Precision) for value in self.overrides.values()):
            raise UsageError("Each of Precision's overrides must itself be a Precision.")
