"""The entries of a checkpoint's manifest. The keys are the stored format, so they never change."""

from typing import NotRequired, TypedDict

from shardweave.checkpoint.description import Description
from shardweave.checkpoint.values import Json


class FileEntry(TypedDict):
    bytes: int
    crc32: int


class ChunkEntry(TypedDict):
    """A box of a tensor, stored row-major from byte `start` of `file`."""

    file: str
    start: int
    offsets: list[int]
    sizes: list[int]


class TensorEntry(TypedDict):
    dtype: str
    shape: list[int]  # Unsharded.
    chunks: list[ChunkEntry]


# An optimizer's parameter group. "class" is a keyword, which rules out the class syntax.
GroupEntry = TypedDict("GroupEntry", {"class": str, "options": Json, "parameters": list[str]})


class Content(TypedDict):
    """All that the manifest's digest covers."""

    tensors: dict[str, TensorEntry]  # By "model/NAME" or "optimizer/NAME/FIELD".
    groups: list[GroupEntry]
    scalars: dict[str, Json]  # Optimizer state that is no tensor, by "optimizer/NAME/FIELD".
    files: dict[str, FileEntry]
    records: list[str]  # Each rank's JSON file.
    aliases: dict[str, str]  # From the other names of a tied tensor to its first.
    objects: Json  # The modules' extra state.
    config: dict[str, Json] | None  # The Hugging Face configuration.
    description: NotRequired[Description | None]  # For `export`. Earlier releases wrote none.
