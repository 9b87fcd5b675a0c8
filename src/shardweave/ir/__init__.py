"""The graph."""

from shardweave.ir.graph import *  # noqa: F403
