"""The process of one locally started rank. It leaves its failure for the launcher to tell."""

import json
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path

from shardweave.cli import importing, tolerate_any_locale
from shardweave.cli.settings import Settings
from shardweave.errors import RankError, ShardweaveError


def _die_with(launcher: int) -> None:
    while os.getppid() == launcher:
        time.sleep(0.5)
    os._exit(1)


def main(folder: Path, launcher: int) -> None:
    threading.Thread(target=_die_with, args=(launcher,), daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Until training starts there is nothing to save.
    tolerate_any_locale()
    rank = int(os.environ["RANK"])
    warnings.formatwarning = lambda message, *_, **__: "" if rank else f"warning: {message}\n"
    with importing():
        from shardweave.cli.trainer import train_rank
        from shardweave.comm.watchdog import watchdog

    try:
        train_rank(Settings(**json.loads((folder / "settings.json").read_text())), prepared=True)
    except Exception as error:
        text = (
            f"error: {error}"
            if isinstance(error, ShardweaveError)
            else f"Rank {rank}: {traceback.format_exc()}"
        )
        # A rank's own failure comes before its account of another's, and an earlier before a later.
        name = f"failure-{isinstance(error, RankError):d}-{time.time_ns()}.txt"
        (folder / name).write_text(text, "utf-8", "backslashreplace")
        watchdog.announce(error)
        sys.stdout.flush()
        os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
