"""Counts the matrix arithmetic that a step really does, without asking the planner."""

import math

from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode


class Arithmetic(TorchDispatchMode):
    """Multiplications in products and in attention. Convolutions and lookups do not count."""

    def __init__(self):
        super().__init__()
        self.multiplications = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.__name__.partition(".")[0].rstrip("_")
        if not any(isinstance(each, FakeTensor) for each in args):  # An audit computes nothing.
            self.multiplications += _multiplications(name, args)
        return op(*args, **kwargs or {})


def _multiplications(name, args):
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        left, right = args[-2:]
        return left.numel() * right.shape[-1]
    if name == "_grouped_mm":
        return args[0].numel() * args[1].shape[-1]
    if "scaled_dot_product" in name:
        is_backward = name.endswith("backward")
        query, key = args[1:3] if is_backward else args[:2]
        return (5 if is_backward else 2) * math.prod(query.shape) * key.shape[-2]
    return 0
