"""Compute that the graph cannot see into, such as a module that runs eagerly."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardweave.plan.machine import Device


class Opaque(ABC):
    """The operator of a node that is called as Python, between the compiled stretches of its region.

    It edits no operand, and its results own their memory. Its `repr` tells an audit what it does.
    """

    name: str

    @abstractmethod
    def __call__(self, *operands: Any) -> Sequence[Tensor]:
        """From the node's arguments to the node's results."""

    def seconds(self, device: Device) -> float:
        """An estimate. It is never measured, as it might not take made-up inputs."""
        return device.launch_seconds

    def __repr__(self) -> str:
        return self.name
