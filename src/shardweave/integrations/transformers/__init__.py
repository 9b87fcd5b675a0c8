"""transformers' `Trainer` on shardweave, and the same for any subclass of it."""

from shardweave.errors import require

require("transformers", "trainer")
require("accelerate", "trainer")

from shardweave.integrations.transformers.subclasses import with_shardweave  # noqa: E402
from shardweave.integrations.transformers.trainer import Trainer  # noqa: E402

__all__ = ["Trainer", "with_shardweave"]
