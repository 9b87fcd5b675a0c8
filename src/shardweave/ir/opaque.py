"""Compute that the graph cannot see into, such as a module that runs eagerly."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from shardweave.plan.machine import Device
from shardweave.plan.workload import Cost

if TYPE_CHECKING:
    from shardweave._torch import FakeTensorMode
    from shardweave.ir.codegen import Listing
    from shardweave.ir.graph import Graph
    from shardweave.ir.nodes import Node

Compiler = Callable[["Listing", "FakeTensorMode"], Callable[..., Sequence[Tensor]]]


class Opaque(ABC):
    """The operator of a node that is called as Python, between the compiled stretches of its region.

    It edits no operand, and its results own their memory. Its `repr` tells an audit what it does.
    """

    name: str
    is_pure = False  # Whether it has no effect, so that it can be timed on made-up inputs.

    @abstractmethod
    def __call__(self, *operands: Any) -> Sequence[Tensor]:
        """From the node's arguments to the node's results."""

    def seconds(self, device: Device) -> float:
        """An estimate. Unless it is pure it is never measured, as it might not take made-up inputs."""
        return device.launch_seconds

    def cost(self, node: "Node", device: Device, cost_of: Callable[["Graph"], Cost]) -> Cost:
        """Its time, and its memory beside its results. `cost_of` serves one that runs a graph."""
        return Cost(self.seconds(device))

    def compile(self, compiler: Compiler) -> None:  # noqa: B027
        """Called before it first runs, for one that has code of its own to compile."""

    def __repr__(self) -> str:
        return self.name
