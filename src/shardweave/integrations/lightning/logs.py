"""Makes `self.log` record the value of one process, and the same one on every rank."""

import copy
import inspect
import numbers
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor, nn
from torchmetrics import Metric

from shardweave import _torch
from shardweave.errors import ShardweaveWarning, UsageError
from shardweave.integrations import patches
from shardweave.integrations.lightning import fillers
from shardweave.integrations.lightning.rounds import Rounds
from shardweave.mesh.parallel_mesh import ParallelMesh

_OPTIONS = list(inspect.signature(LightningModule.log).parameters)[3:]


def of_all_ranks(value: Tensor, mesh: ParallelMesh, label: str) -> Tensor:
    """Each data rank's scalar, in float64. The host does not wait for it."""
    values = torch.zeros(mesh.data.size, 1, dtype=torch.float64, device=mesh.device)
    values[mesh.data.index] = value.detach().reshape(())
    mesh.data.all_gather([values], label).wait()
    return values.flatten()


def combined(values: Tensor, sizes: Sequence[float], reduction: str = "mean") -> Tensor:
    """The ranks' `values` as one. A rank whose size is 0 does not count."""
    counted = [(value, size) for value, size in zip(values, sizes) if size]
    if reduction in ("sum", "min", "max"):
        result: Tensor = getattr(torch, reduction)(torch.stack([value for value, _ in counted]))
        return result
    return torch.stack([value * size for value, size in counted]).sum() / sum(sizes)


class Logs:
    """Combines what the ranks log, before Lightning sees it. So each call is a collective."""

    def __init__(self, module: LightningModule, rounds: Rounds) -> None:
        self._module, self._rounds, self._mesh = module, rounds, rounds.mesh
        self._latest_inputs: dict[int, Any] = {}  # By the `id` of a metric.

    def attach(self, undo: ExitStack) -> None:
        def note_inputs(metric: nn.Module, args: Any, kwargs: Any, _: object) -> None:
            self._latest_inputs[id(metric)] = args, kwargs

        patches.silence(undo, "It is recommended to use `self.log(")
        for each in self._module.modules():
            if isinstance(each, LightningModule):
                patches.replace(undo, each, "log", self._log)
            elif isinstance(each, Metric):
                undo.enter_context(each.register_forward_hook(note_inputs, with_kwargs=True))
        for callback in vars(self._module.trainer)["callbacks"]:
            patches.replace(undo, callback, "log", lambda _, *a, **k: self._module.log(*a, **k))

    def _log(self, log: Callable[..., None], name: str, value: Any, *args: Any, **kw: Any) -> None:
        options = dict(zip(_OPTIONS, args)) | kw
        if not options.get("rank_zero_only"):
            if isinstance(value, Metric):
                self._combine_metric(name, value, options)
            elif isinstance(value, numbers.Real) or (
                isinstance(value, Tensor) and value.numel() == 1
            ):
                value = self._combine_scalar(name, value, options)
        log(name, value, **options)  # Lightning refuses any other value.

    def _combine_scalar(self, name: str, value: Any, options: dict[str, Any]) -> Tensor:
        if options.get("sync_dist_group") not in (None, torch.distributed.group.WORLD):
            raise UsageError(
                f"self.log({name!r}) has a sync_dist_group, but values are combined over all "
                "ranks. Leave it out."
            )
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        if not isinstance(value, Tensor):
            value = torch.tensor(value, dtype=torch.float64)
        elif value.dtype == torch.float64:
            dtype = value.dtype
        given, is_in_batch = options.get("batch_size"), self._rounds.deal is not None
        occasion = f"calling self.log({name!r}) without rank_zero_only=True"
        shares = self._mesh.control.share(occasion, self._share(given))
        weights, sizes = zip(*shares)
        values = of_all_ranks(value, self._mesh, f"logging {name}")
        if is_in_batch or given is not None:
            options["batch_size"] = sum(sizes)
        if not is_in_batch and not options.get("sync_dist"):
            if values.allclose(values[0], rtol=0, atol=0, equal_nan=True):
                return values[0].to(dtype)
            _warn_of_difference(name)
        reduction = options.get("reduce_fx", "mean")
        reduction = getattr(reduction, "__name__", reduction).lower()
        weights = weights if any(weights) else (1,) * len(weights)
        of_round = self._rounds.value_of(value, values) if reduction == "mean" else None
        return (combined(values, weights, reduction) if of_round is None else of_round).to(dtype)

    def _share(self, given: int | None) -> tuple[int, int]:
        """This rank's weight in a value, and what it adds to the batch size that is logged."""
        deal, dealer = self._rounds.deal, self._rounds.dealer
        if deal is None:
            rows = self._rounds.rows_seen if given is None else int(given)
            return rows, rows
        if deal.is_filler:
            return 0, 0
        # The loader's own batch size is often passed even for a last batch that is shorter.
        if dealer is not None and dealer.batch_size and given in (None, dealer.batch_size):
            return deal.rows[deal.rank], int(given or deal.rows[deal.rank])
        if given is None:
            given = 1
            with suppress(MisconfigurationException):
                given = extract_batch_size(self._rounds.batch)
        return int(given), int(given)

    def _combine_metric(self, name: str, metric: Metric, options: dict[str, Any]) -> None:
        """torchmetrics combines the value of an epoch by itself, but not that of a batch."""
        if not metric.sync_on_compute:
            raise UsageError(
                f"The metric {name!r} has sync_on_compute=False, so each rank would log the value "
                "of its own rows. Leave that out."
            )
        deal, on_step = self._rounds.deal, options.get("on_step")
        if on_step is None:
            on_step = self._module.trainer.training
        inputs = self._latest_inputs.pop(id(metric), None)
        if deal is None or not on_step or inputs is None:
            return
        args, kwargs = inputs
        of_round = _empty_copy(metric)
        with ExitStack() as undo:
            if deal.is_filler:
                fillers.remember_metrics([of_round], undo)
            of_round.update(*args, **kwargs)
        metric._forward_cache = of_round.compute()


def _empty_copy(metric: Metric) -> Metric:
    """`clone` would copy all that the metric has collected, and fail on values with a graph."""
    held = _torch.pytree.tree_leaves([vars(each) for each in metric.modules()])
    shared = {id(each): each for each in held if isinstance(each, Tensor)}
    empty = copy.deepcopy(metric, shared)
    empty.reset()
    return empty


def _warn_of_difference(name: str) -> None:
    warnings.warn(
        f"self.log({name!r}) is called outside a batch, with values that differ between ranks. "
        "They are combined by reduce_fx, with a mean weighted by rows, which is wrong for a score "
        "such as F1. Compute that with torchmetrics, or pass sync_dist=True if this is right.",
        ShardweaveWarning,
        stacklevel=5,
    )
