"""The ranks of a job: starting them, naming the axes that they lie along, and timing their links."""

from shardweave.mesh.startup import data_rank, init

__all__ = ["data_rank", "init"]
