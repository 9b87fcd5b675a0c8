"""Accelerate's `Accelerator`, whose `prepare` shards."""

from shardweave.errors import require

require("accelerate", "accelerate")

from shardweave.integrations.accelerate.accelerator import Accelerator  # noqa: E402

__all__ = ["Accelerator"]
