"""The graph that capture makes, passes rewrite and the runtime cuts into regions."""

from shardweave.ir.collective import Collective, CollectiveCall
from shardweave.ir.graph import Graph
from shardweave.ir.nodes import (
    SYMBOLIC,
    GraphInput,
    Node,
    Origin,
    Ref,
    Size,
    Source,
    TensorMeta,
    Value,
    View,
    ancestry,
    aten,
    chained,
)
from shardweave.ir.outputs import GradientTerm, GraphOutput, Loss, StateUpdate, Work

__all__ = [
    "SYMBOLIC",
    "Collective",
    "CollectiveCall",
    "GradientTerm",
    "Graph",
    "GraphInput",
    "GraphOutput",
    "Loss",
    "Node",
    "Origin",
    "Ref",
    "Size",
    "Source",
    "StateUpdate",
    "TensorMeta",
    "Value",
    "View",
    "Work",
    "ancestry",
    "aten",
    "chained",
]
