"""The `shardweave` command. It imports torch only once there is work to do."""

import contextlib
import gc
import io
import sys
from collections.abc import Iterator

from shardweave.errors import ShardweaveError, require


def tolerate_any_locale() -> None:
    """A character that the terminal lacks is no reason to stop."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector off torch's objects, which all stay. That is seconds at the start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def main() -> None:
    tolerate_any_locale()
    try:
        require("typer", "train")
        from shardweave.cli.commands import app

        app(prog_name="shardweave")
    except ShardweaveError as error:
        sys.exit(f"error: {error}")
