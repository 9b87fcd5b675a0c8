"""Reads a file of settings that a user has written."""

import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from shardweave.errors import UsageError, suggest


def read_settings(path: Path, known: Collection[str]) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UsageError(f"{path} is not TOML in UTF-8: {error}.") from error
    for key in values:
        if key not in known:
            raise UsageError(f"{path}: there is no setting {key!r}. {suggest(key, known)}")
    return values
