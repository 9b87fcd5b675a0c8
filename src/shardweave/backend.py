"""The released import path of the `torch.compile` backend."""

from shardweave.compile_backend import compile_graph

__all__ = ["compile_graph"]
