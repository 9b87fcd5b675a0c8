"""The `shardweave` command. It imports torch only once there is work to do."""

import contextlib
import gc
import io
import os
import sys
import threading
import time
from collections.abc import Iterator

from shardweave.errors import ShardweaveError, require


def tolerate_any_locale() -> None:
    """Print "?" for a character that the terminal's encoding lacks, rather than raise."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector for a block of imports, and then exempt what they made.

    torch's objects all stay alive, and scanning them again and again would take seconds.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def die_with(parent: int) -> None:
    """End this process once its parent has ended, even by SIGKILL."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    tolerate_any_locale()
    try:
        require("typer", "train")
        from shardweave.cli.commands import app

        app(prog_name="shardweave")
    except ShardweaveError as error:
        sys.exit(f"error: {error}")
