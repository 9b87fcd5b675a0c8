"""What a loss is a mean over, by which the ranks' losses are weighted."""

import enum
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardweave import _torch
from shardweave.errors import ShardweaveWarning
from shardweave.integrations.dealing import Deal
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.state import conversions
from shardweave.wrap import names

IGNORED = -100  # The label of what is not scored.
LABELS = ("shift_labels", "labels")
_SHIFTED = ("shift_logits", "shifted_")

Count = Tensor | float | None  # What a loss is a mean over. None: the rows.


class Reduction(enum.Enum):
    """How a model makes one loss of a batch."""

    LABELS = enum.auto()  # The mean over its scored labels.
    NEXT_LABELS = enum.auto()  # The same, but no position predicts a row's first label.
    ROWS = enum.auto()
    SUM = enum.auto()


def reduction_of(model: nn.Module) -> Reduction:
    """That of the transformers model which it is or wraps."""
    found: list[Any] = [each.module for each in conversions.outermost_models(model)]
    if len(found) != 1:
        return Reduction.LABELS
    from transformers.models.auto.modeling_auto import MODEL_FOR_CTC_MAPPING_NAMES

    (inner,) = found
    if any(base.__name__ in MODEL_FOR_CTC_MAPPING_NAMES.values() for base in type(inner).__mro__):
        return Reduction.SUM if inner.config.ctc_loss_reduction == "sum" else Reduction.ROWS
    return Reduction.NEXT_LABELS if _shifts_labels(inner) else Reduction.LABELS


def _shifts_labels(model: Any) -> bool:
    """A class's name does not tell, so this goes by the code of its `forward`.

    That calls transformers' causal loss, or else keeps what it shifts in variables named for it.
    """
    from transformers.loss.loss_utils import ForCausalLMLoss

    if getattr(model.config, "is_encoder_decoder", False):
        return False
    for base in type(model).__mro__:
        code = getattr(inspect.unwrap(vars(base).get("forward", len)), "__code__", None)
        if code and "loss_function" in code.co_names:
            return model.loss_function is ForCausalLMLoss
        if code and any(name.startswith(_SHIFTED) for name in code.co_varnames):
            return True
    return False


def scored(inputs: object, reduction: Reduction) -> Tensor | None:
    """How many labels of a batch the loss is a mean over, or None if it goes by rows."""
    if reduction in (Reduction.ROWS, Reduction.SUM):
        return None
    shifts_labels = reduction is Reduction.NEXT_LABELS
    for name in LABELS:
        if isinstance(inputs, Mapping) and isinstance(labels := inputs.get(name), Tensor):
            is_shifted = shifts_labels and name == "labels" and labels.dim() > 1
            return (labels[..., 1:] if is_shifted else labels).ne(IGNORED).sum()
    return None


def fractions(counts: Sequence[Count], deals: Sequence[Deal], mesh: ParallelMesh) -> Tensor:
    """By round and data rank, the part of all that was counted. Where nothing was, that of the rows.

    `counts` are this rank's, one for each round. It is collective.
    """
    table = torch.zeros(len(deals), mesh.data.size, dtype=torch.float64, device=mesh.device)
    for position, (count, deal) in enumerate(zip(counts, deals)):
        if count is not None and not deal.is_filler:
            table[position, deal.rank] = count
    mesh.data.all_reduce([table], "counting labels").wait()
    totals = table.sum(1, keepdim=True)
    return torch.where(totals > 0, table / totals, _fractions_of_rows(deals, mesh))


def _fractions_of_rows(deals: Sequence[Deal], mesh: ParallelMesh) -> Tensor:
    table = torch.tensor([deal.fractions for deal in deals], dtype=torch.float64)
    return mesh.hardware.upload(table.view(len(deals), mesh.data.size))


class _Loss(NamedTuple):
    value: Tensor
    version: int | None  # `loss *= share` makes it another loss. None under torch.compile.
    items: Callable[[], Tensor | None]  # Of what it is a mean over. None: the rows.
    is_sum: bool

    def is_same_as(self, loss: Tensor) -> bool:
        """Whether `loss` is this one or a detached view of it."""
        is_view = loss.data_ptr() == self.value.data_ptr() and loss.shape == self.value.shape
        return is_view and self.version in (None, _torch.version(loss))


class ModelLosses:
    """Recognises a cross-entropy, or a transformers model's own loss, when a loop hands it over.

    Of any other loss only the rows are known. All ranks run the same code, and so recognise alike.
    """

    def __init__(self, mesh: ParallelMesh) -> None:
        self._mesh = mesh
        self._known: list[_Loss] = []  # Since the last `forget` or forward pass.
        self._other_losses = 0

    def watch(self, model: nn.Module) -> list[RemovableHandle]:
        handles = []
        for inner in conversions.outermost_models(model) if self._mesh.data.size > 1 else ():
            # PEFT calls the `forward` of the model within it directly, and so skips its hooks.
            around = map(model.get_submodule, names.ancestors(inner.path))
            hook = self._noting(reduction_of(inner.module))
            for module in (each for each in around if each is inner.module or _is_pefts(each)):
                handles.append(module.register_forward_hook(hook, with_kwargs=True))
        return handles

    def _noting(self, reduction: Reduction) -> Any:
        """A function, since a deep copy of the model would copy the owner of a method."""

        def note(_: nn.Module, args: object, kwargs: Mapping[str, object], outputs: Any) -> None:
            labels = {name: kwargs.get(name) for name in LABELS}
            first = outputs[0] if isinstance(outputs, tuple) and outputs else None
            loss = outputs.get("loss") if isinstance(outputs, Mapping) else first
            if not isinstance(loss, Tensor) or loss.dim():
                return
            # A prompt adds labels on the way in, so the innermost module's count is the right one.
            is_new = not any(each.value is loss for each in self._known)
            if is_new and kwargs.get("num_items_in_batch") is None:
                version = None if torch.compiler.is_compiling() else _torch.version(loss)
                is_sum = reduction is Reduction.SUM
                self._known = [_Loss(loss, version, lambda: scored(labels, reduction), is_sum)]

        return note

    def forget(self) -> None:
        self._known = []

    def factors(self, loss: object, deal: Deal) -> Tensor | None:
        """By data rank, those on `loss` whose sum is one process's. None if it is not recognised."""
        if not isinstance(loss, Tensor) or self._mesh.data.size == 1:
            return None
        if entropy := _torch.cross_entropy_behind(loss):
            # It is kept, since a backward pass frees what autograd knows of it.
            certain = _Loss(loss, _torch.version(loss), lambda: entropy.weight, entropy.is_sum)
            self._known.insert(0, certain)
        known = next((each for each in self._known if each.is_same_as(loss)), None)
        return None if known is None else self._factors(known, deal)

    def weight(self, loss: Tensor, deal: Deal) -> Tensor | float:
        """The factor on this rank's `loss` in a backward pass, whose gradients are averaged."""
        if (factors := self.factors(loss, deal)) is not None:
            return factors[deal.rank] * len(factors)
        if self._known and self._known[0].value.requires_grad:
            self._warn_if_rows_differ_from_labels(self._known[0], deal)
        return deal.weight

    def _factors(self, loss: _Loss, deal: Deal) -> Tensor:
        count = None if loss.is_sum else loss.items()
        if count is not None:
            return fractions([count], [deal], self._mesh)[0]
        by_rows = _fractions_of_rows([deal], self._mesh)[0]
        return (by_rows > 0).double() if loss.is_sum else by_rows

    def _warn_if_rows_differ_from_labels(self, known: _Loss, deal: Deal) -> None:
        self._other_losses += 1
        if self._other_losses.bit_count() > 1:  # Looking waits for the device.
            return
        by_rows = torch.tensor(deal.fractions, dtype=torch.float64)
        if not torch.allclose(self._factors(known, deal).cpu(), by_rows):
            warnings.warn(
                "The ranks' batches have different numbers of labels, but this loss is not the "
                "model's own, so each rank's counts by its rows. Unless you have weighted it "
                "yourself, hand over outputs.loss as it is.",
                ShardweaveWarning,
                stacklevel=1,
            )


def _is_pefts(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")
