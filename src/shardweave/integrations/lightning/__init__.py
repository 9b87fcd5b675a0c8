"""A Lightning strategy that shards the model. Importing this registers it as "shardweave"."""

from shardweave.errors import require

require("lightning.pytorch", "lightning")

from shardweave.integrations.lightning.strategy import Strategy, register  # noqa: E402

register()

__all__ = ["Strategy"]
