"""Embedding lookups that move the rows a batch uses, not the table.

Gathering a large table would stall the start of a step, and reducing its gradient the end. But the
host must read the indices to route them, so a GPU gathers the table instead.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shardweave.comm.communicator import Communicator
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.state.parameter import Parameter
from shardweave.state.sharding import Sharding

SMALLEST_TABLE_BYTES = 4 * 2**20
_ROWS_PER_TOKEN = 4


def large_tables(sharding: Sharding, tokens: int) -> set[Parameter]:
    """The embeddings of which a step of `tokens` per rank can use only a small part."""
    if sharding.mesh.shards.native:
        return set()
    return {
        parameter
        for parameter in sharding.parameters
        if any(isinstance(module, nn.Embedding) for module, _ in parameter.slots)
        and not parameter.encoding
        and parameter.split
        and parameter.split.dim == 0
        and parameter.shape[0] >= _ROWS_PER_TOKEN * tokens
        and parameter.tensor.numel() * parameter.compute_dtype.itemsize >= SMALLEST_TABLE_BYTES
    }


def communicator_for(mesh: ParallelMesh) -> Communicator:
    """A connection of their own, so that lookups do not queue behind prefetched weights."""
    return mesh.communicator("lookups", mesh.shards.ranks)


def _counts_from(communicator: Communicator, counts: Sequence[int], label: str) -> list[int]:
    ones = [1] * communicator.size
    received: list[int] = communicator.all_to_all(
        torch.tensor(counts, device=communicator.device), ones, ones, label
    ).tolist()
    return received


class _Route:
    """Tells each owner which of its rows this rank means, every row once."""

    def __init__(self, mesh: ParallelMesh, table: Parameter, indices: Tensor, label: str) -> None:
        assert table.split is not None
        self.communicator = communicator_for(mesh)
        rows, self.inverse = torch.unique(indices.long(), return_inverse=True)
        if len(rows) and not 0 <= int(rows[0]) <= int(rows[-1]) < table.shape[0]:
            raise IndexError(
                f"{table.name} has {table.shape[0]} rows, but the batch has indices from "
                f"{int(rows[0])} to {int(rows[-1])}."
            )
        self.rows = rows
        self.asked = torch.bincount(
            rows // table.split.chunk, minlength=self.communicator.size
        ).tolist()
        self.served = _counts_from(self.communicator, self.asked, label)
        self.own_rows = self.communicator.all_to_all(
            rows % table.split.chunk, self.asked, self.served, label
        )


def look_up(mesh: ParallelMesh, table: Parameter, indices: Tensor) -> Tensor:
    label = f"rows of {table.name}"
    route = _Route(mesh, table, indices, label)
    served = table.local.detach()[route.own_rows].to(table.compute_dtype)
    return route.communicator.all_to_all(served, route.served, route.asked, label)[route.inverse]


def return_rows(
    mesh: ParallelMesh, table: Parameter, gradients: Tensor, indices: Tensor, padding: int
) -> tuple[Tensor, Tensor]:
    """Send row gradients to their owners. Returns the local rows and gradients that arrive."""
    label = f"row gradients of {table.name}"
    route = _Route(mesh, table, indices.flatten(), label)
    flat = gradients.reshape(-1, table.shape[1]).to(table.reduce_dtype)
    summed = flat.new_zeros(len(route.rows), table.shape[1])
    mesh.hardware.add_rows(summed, route.inverse, flat)
    summed.masked_fill_((route.rows == padding)[:, None], 0)
    rows, summed = (
        route.own_rows,
        route.communicator.all_to_all(summed, route.asked, route.served, label),
    )
    if (copies := mesh.replicas.size) > 1:
        sent = [len(rows)] * copies
        received = _counts_from(mesh.replicas, sent, label)
        rows = mesh.replicas.all_to_all(rows.repeat(copies), sent, received, label)
        summed = mesh.replicas.all_to_all(summed.repeat(copies, 1), sent, received, label)
    return rows, summed


def scatter_rows(
    mesh: ParallelMesh, total: Tensor, gradients: Tensor, indices: Tensor, padding: int
) -> None:
    """Add one lookup's gradient in place, without making a table of zeros for it."""
    rows = indices.flatten()
    flat = gradients.reshape(len(rows), total.shape[1]).to(total.dtype)
    if padding >= 0:
        flat = flat.masked_fill((rows == padding)[:, None], 0)
    mesh.hardware.add_rows(total, rows, flat)
