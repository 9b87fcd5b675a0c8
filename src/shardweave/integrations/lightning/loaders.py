"""Which of Lightning's data loaders are dealt to the ranks, and how."""

from typing import Any

from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from torch.utils.data import DataLoader, DistributedSampler

from shardweave.errors import UsageError
from shardweave.integrations.dealing import dealer_of, dealt
from shardweave.mesh.parallel_mesh import ParallelMesh

OWN_SPLIT = "split the data by rank yourself and pass Trainer(use_distributed_sampler=False)"


def for_this_rank(loader: object, mesh: ParallelMesh) -> object:
    """`loader` dealt, unless it gives each rank other rows already."""
    order = getattr(loader, "batch_sampler", None)
    samplers = getattr(loader, "sampler", None), order, getattr(order, "sampler", None)
    is_split = any(isinstance(each, DistributedSampler) for each in samplers)
    if is_split or dealer_of(loader) is not None:
        return loader
    if not isinstance(loader, DataLoader) or not _iterates_as_torchs(loader):
        raise UsageError(
            f"The batches of a {type(loader).__name__} cannot be dealt to ranks, so all would get "
            f"the same. Use torch's own DataLoader, or {OWN_SPLIT}."
        )
    if isinstance(order, _IndexBatchSamplerWrapper):
        return dealt(loader, mesh, _recording_indices)
    return dealt(loader, mesh)


def _iterates_as_torchs(loader: DataLoader[Any]) -> bool:
    return type(loader).__iter__ is DataLoader.__iter__ and not hasattr(loader, "state_dict")


def _recording_indices(dataset: Any, batch_sampler: Any = None, **options: Any) -> DataLoader[Any]:
    """Prediction writers are told the rows of each batch, which must be those of this rank."""
    if batch_sampler is None:
        return DataLoader(dataset, **options)
    batch_sampler.source = batch_sampler.source._batch_sampler
    recorder: Any = _IndexBatchSamplerWrapper(batch_sampler)
    recorder.batch_sampler = batch_sampler  # Where `dealer_of` looks.
    return DataLoader(dataset, batch_sampler=recorder, **options)
