"""`torch.compile(model, backend="shardweave")`: bucket and reorder any graph's collectives."""

from shardweave.compile_backend.pipeline import compile_graph

__all__ = ["compile_graph"]
