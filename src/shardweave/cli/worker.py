"""The process of one locally started rank.

It reads its settings from the launcher's folder. If it fails, it writes its error there and prints
nothing, so that the launcher can show one message for all ranks.
"""

import json
import os
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path

from shardweave.cli import die_with, importing, tolerate_any_locale
from shardweave.cli.settings import Settings
from shardweave.errors import RankError, ShardweaveError


def _write_failure(folder: Path, rank: int, error: Exception) -> None:
    if isinstance(error, ShardweaveError):
        text = f"error: {error}"
    else:
        text = f"Rank {rank}: {traceback.format_exc()}"
    # The launcher shows the first by name: a rank's own error before its report of another's, and
    # then the earliest.
    precedence = 1 if isinstance(error, RankError) else 0
    path = folder / f"failure-{precedence}-{time.time_ns()}.txt"
    path.write_text(text, "utf-8", "backslashreplace")


def main(folder: Path, launcher: int) -> None:
    die_with(launcher)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Until training starts there is nothing to save.
    tolerate_any_locale()
    rank = int(os.environ["RANK"])
    # All ranks give the same warnings, so only rank 0's are shown.
    warnings.formatwarning = lambda message, *_, **__: "" if rank else f"warning: {message}\n"
    with importing():
        from shardweave.cli.trainer import train_rank
        from shardweave.comm.watchdog import watchdog

    try:
        train_rank(Settings(**json.loads((folder / "settings.json").read_text())), prepared=True)
    except Exception as error:
        _write_failure(folder, rank, error)
        watchdog.announce(error)
        sys.stdout.flush()
        os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
