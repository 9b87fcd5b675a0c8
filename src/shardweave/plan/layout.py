"""The axes of the mesh, by name, and how many ranks lie along each."""

import math
from dataclasses import dataclass, fields


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The size of each mesh axis. Ranks are numbered so that the last axis varies fastest.

    The fields are the one list of axes. Other code asks for an axis by name, never by position.
    """

    pipeline: int = 1
    replicate: int = 1
    shard: int = 1
    tensor: int = 1

    def sizes(self) -> dict[str, int]:
        """The dimensions of its mesh. An axis that splits operators is one only if it is used."""
        sizes = {axis: getattr(self, axis) for axis in AXES}
        return {axis: size for axis, size in sizes.items() if size != 1 or axis not in SPLIT_AXES}

    def size(self, *axes: str) -> int:
        """How many ranks differ only along `axes`."""
        return math.prod(getattr(self, axis) for axis in axes)

    @property
    def data_ranks(self) -> int:
        return self.size(*DATA_AXES)

    def __str__(self) -> str:
        return " × ".join(f"{axis} {size}" for axis, size in self.sizes().items())


AXES = tuple(field.name for field in fields(Layout))
# Ranks that differ along these read different data, so their gradients are summed.
DATA_AXES = ("replicate", "shard")
# Ranks that differ along these read the same data, and split each operator's work.
SPLIT_AXES = ("tensor",)
