"""Gathering parameters and reducing their gradients, a bucket at a time."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from shardweave.comm import collectives
from shardweave.comm.endpoint import Pending
from shardweave.comm.fabric import Fabric
from shardweave.comm.packing import Split
from shardweave.sharding.parameter import Parameter


def gather(
    fabric: Fabric, parameters: Sequence[Parameter], label: str, *, as_stored: bool = False
) -> Pending[list[Tensor]]:
    """The whole parameters in their compute dtypes. The sharded ones travel in one collective."""
    dtypes = [p.dtype if as_stored else p.compute_dtype for p in parameters]
    parts = [parameter.local.detach() for parameter in parameters]
    sharded = {index: p.split for index, p in enumerate(parameters) if p.split}
    started = collectives.gather(
        fabric.shards,
        [parts[index] for index in sharded],
        list(sharded.values()),
        [dtypes[index] for index in sharded],
        label,
    )

    def merge(gathered: list[Tensor]) -> list[Tensor]:
        wholes = dict(zip(sharded, gathered))
        return [wholes.get(index, part).to(dtypes[index]) for index, part in enumerate(parts)]

    return started.then(merge)


class Reduction:
    """Sums whole gradients over the data ranks, leaving each rank its part.

    A gradient of None counts as zeros. With `may_differ`, ranks also count who had one, and a
    parameter that none of them used gets None.
    """

    def __init__(
        self,
        fabric: Fabric,
        parameters: Sequence[Parameter],
        gradients: Sequence[Tensor | None],
        label: str,
        *,
        may_differ: bool = False,
    ) -> None:
        self._fabric, self.parameters, self._label = fabric, parameters, label
        self._missing = [index for index, gradient in enumerate(gradients) if gradient is None]
        self._scattering: list[tuple[list[int], Pending[list[Tensor]], collectives.Bucket]] = []
        self._summing: list[tuple[list[int], Pending[list[Tensor]]]] = []
        self._results: dict[int, Tensor | None] = {}
        if fabric.data.size == 1:
            self._results = dict(enumerate(gradients))
            return
        groups = defaultdict(list)
        for index, parameter in enumerate(parameters):
            groups[parameter.split is not None, parameter.reduce_dtype].append(index)
        tensors = list(gradients)
        splits = [parameter.split for parameter in parameters]
        shapes = [parameter.shape for parameter in parameters]
        if may_differ and len(parameters) > 1:  # The counts ride along as one more gradient.
            (sharded, _), indices = next(iter(groups.items()))
            copies = fabric.shards.size if sharded else 1
            indices.append(len(tensors))
            used = torch.ones(copies, len(parameters), device=fabric.device)
            for index in self._missing:
                used[:, index] = 0
            tensors.append(used)
            shapes.append(tuple(used.shape))
            splits.append(Split(shapes[-1], 0, copies))
        for (sharded, dtype), indices in groups.items():
            own = [tensors[index] for index in indices]
            if sharded:
                cuts = [split for index in indices if (split := splits[index])]
                started, bucket = collectives.reduce_scatter(fabric.shards, own, cuts, dtype, label)
                self._scattering.append((indices, started, bucket))
            else:
                sizes = [shapes[index] for index in indices]
                self._summing.append(
                    (indices, collectives.all_reduce(fabric.data, own, sizes, dtype, label))
                )

    def replicate(self) -> None:
        """HSDP's second half: once the parts are scattered, sum them across replicas."""
        for indices, started, bucket in self._scattering:
            summed = self._fabric.replicas.all_reduce(started.wait(), self._label)
            self._summing.append((indices, summed.then(bucket.parts)))
        self._scattering = []

    def wait(self) -> list[Tensor | None]:
        self.replicate()
        for indices, started in self._summing:
            self._results.update(zip(indices, started.wait()))
        self._summing = []
        parts = []
        for index, parameter in enumerate(self.parameters):
            part = self._results[index]
            if part is not None and parameter.split:
                part = parameter.split.trim(part, self._fabric.place.shard)
            parts.append(part)
        counts = self._results.get(len(parts))
        if counts is not None and self._missing:
            users = counts[0].tolist()
            return [part if users[index] else None for index, part in enumerate(parts)]
        return parts
