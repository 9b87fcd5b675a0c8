"""Checks that all ranks have the same data, without which dealing it would skip and repeat rows."""

import functools
import random
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from shardweave.capture import batches
from shardweave.checkpoint.randomness import random_state, restore_random_state
from shardweave.comm.control import Control, union
from shardweave.errors import RankError

_OCCASION = "comparing the ranks' data"


def require_equal(control: Control, value: object) -> None:
    if len(control.fold(_OCCASION, [value], union)) > 1:
        raise RankError(
            "The ranks' data loaders start with different rows, so dealing them would skip some "
            "rows and repeat others. Give every rank the loader that one process would have: "
            "the same data and seeds, and no split by rank."
        )


def require_equal_rows(control: Control, loader: DataLoader[Any], indices: Sequence[int]) -> None:
    """Equal indices prove nothing if a dataset has been split by rank, or shuffled with no seed."""
    with control.together(_OCCASION):
        own = _checksum_of_rows(loader, indices)
    if len(control.fold(_OCCASION, [own], union)) > 1:
        # Rows that differ at each reading, whatever the seeds, cannot be compared.
        is_repeatable = own == _checksum_of_rows(loader, indices)
        if all(control.share(_OCCASION, is_repeatable)):
            require_equal(control, own)


def checksum(data: object) -> int:
    """Of the tensors, arrays, numbers and text in it."""
    total = 0

    def add(leaf: object) -> None:
        nonlocal total
        if isinstance(leaf, Tensor):
            leaf = leaf.detach().to_dense().cpu().flatten().clone().view(torch.uint8).numpy()
        if isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject:
            total = zlib.crc32(leaf.tobytes(), total)
        elif isinstance(leaf, int | float | str | bytes):
            total = zlib.crc32(repr(leaf).encode(), total)

    batches.map_tensors(add, data, others=add)
    return total


def _checksum_of_rows(loader: DataLoader[Any], indices: Sequence[int]) -> int:
    """With the same seeds on every rank, and in a worker if the dataset expects to be in one."""
    sample = DataLoader(
        loader.dataset,
        batch_sampler=[list(indices)],
        collate_fn=checksum,
        num_workers=min(loader.num_workers, 1),
        worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
        multiprocessing_context=loader.multiprocessing_context,
    )
    state = random_state()
    try:
        _seed_alike()
        result: int = next(iter(sample))
        return result
    finally:
        restore_random_state(state)


def _start_worker(start: Callable[[int], None] | None, number: int) -> None:
    if start is not None:
        start(number)
    _seed_alike()  # That may have seeded by rank.


def _seed_alike() -> None:
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
