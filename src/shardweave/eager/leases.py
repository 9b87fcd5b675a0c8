"""A unit, gathered for one use, and its place in autograd's graph.

Freeing never invalidates a tensor. Through saved-tensor hooks, autograd saves a reference to the
lease in place of each gathered weight. So freeing only drops the lease's own references, and the
unit is gathered again when backward unpacks one of its weights.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.eager import gathered
from shardweave.eager.gathered import Gathered
from shardweave.state import transfer
from shardweave.state.parameter import Parameter
from shardweave.state.sharding import Unit
from shardweave.state.tensors import layout
from shardweave.state.tensors.unsharding import Averaged

if TYPE_CHECKING:
    from shardweave.eager.engine import Engine

# The lease and the index of each gathered weight that may be freed. The key is the weight's
# storage or, if it is quantised, its `id`.
_freeable: dict[int, tuple["Lease", int]] = {}


class Lease:
    """Owns the gathered parameters of one unit, for one forward use and its backward.

    Between `open` and `close`, modules read from it and their edits are stored. After that it lives
    for as long as autograd refers to it, and after `free` it gathers again when it is asked.
    """

    def __init__(self, engine: "Engine", unit: Unit, weights: list[Tensor] | None = None) -> None:
        self.engine, self.unit = engine, unit
        self.awaited = set(unit.modules)  # Those that have not returned yet.
        self._weights = weights
        self._tracked: dict[int, Tensor] = {}
        self._shown: dict[tuple[int, bool], Tensor] = {}  # By index, and whether it is tracked.
        self._aliases: dict[int, list[Tensor]] = defaultdict(list)
        self._freeable_keys: list[int] = []

    def weights(self) -> list[Tensor]:
        if self._weights is None:
            self._weights = self.engine.fetch(self.unit)
        return self._weights

    def open(self) -> None:
        self._versions = list(map(_torch.version, self.weights()))
        for index, weight in enumerate(self.weights()):
            if weight.numel():
                self._mark_freeable(_torch.storage_key(weight), index)

    def _mark_freeable(self, key: int, index: int) -> None:
        if self.unit.parameters[index].is_spread and self.unit.reshard is not False:
            _freeable[key] = self, index
            self._freeable_keys.append(key)

    def read(self, index: int) -> Tensor:
        """A parameter of the unit, as its module sees it."""
        self._keep_edit(index)
        parameter = self.unit.parameters[index]
        is_tracked = torch.is_grad_enabled() and parameter.is_trained
        key = index, is_tracked
        if key not in self._shown:
            if parameter.encoding:
                self._shown[key] = parameter.decoded(self.weights()[index])
                self._mark_freeable(id(self._shown[key]), index)
            else:
                weight = self.tracked(index) if is_tracked else self.weights()[index].detach()
                self._shown[key] = Gathered.of(weight, parameter, self._aliases[index])
        return self._shown[key]

    def tracked(self, index: int) -> Tensor:
        """The gathered weight, whose gradient is reduced together with the others of its unit."""
        if index not in self._tracked:
            parameters = self.unit.parameters
            trained = [
                at for at, p in enumerate(parameters) if p.is_trained and at not in self._tracked
            ]
            use = _Use(self, [parameters[at] for at in trained])
            with _torch.without_torch_function():
                if use.synchronize:
                    token = _Deliver.apply(use, *(parameter.tensor for parameter in use.parameters))  # type: ignore[no-untyped-call]
                    _torch.run_last_in_backward(token.grad_fn)
                else:
                    # No gradient arrives through autograd, so the parameters' hooks must not fire.
                    token = torch.empty(0, requires_grad=True, device=self.engine.mesh.device)
                self._tracked.update(zip(trained, _Reduce.apply(use, trained, token)))  # type: ignore[no-untyped-call]
        return self._tracked[index]

    def _keep_edit(self, index: int) -> None:
        """If a module has edited the gathered weight, carry that into the shard."""
        weight, aliases = self.weights()[index], self._aliases[index]
        counted = _torch.version(weight) + sum(map(_torch.version, aliases))
        if counted != self._versions[index]:
            self._versions[index] = counted
            gathered.keep_edit(self.unit.parameters[index], weight, self.engine.mesh)
            self._versions[index] = _torch.version(weight) + sum(map(_torch.version, aliases))

    def close(self, keep_edits: bool) -> None:
        for key in self._freeable_keys:
            _freeable.pop(key, None)
        try:
            if keep_edits:
                for index in sorted({index for index, _ in self._shown}):
                    self._keep_edit(index)
        finally:
            self._tracked, self._shown, self._aliases = {}, {}, defaultdict(list)

    def free(self) -> None:
        self._weights = None


class _Use:
    """What the two autograd nodes of a lease share."""

    def __init__(self, lease: Lease, parameters: Sequence[Parameter]) -> None:
        self.lease, self.parameters = lease, parameters
        self.synchronize = lease.engine.reductions.synchronize
        self.reduction: transfer.Reduction | None = None
        self.terms: Sequence[Tensor | None] = ()  # This rank's gradients, under `create_graph`.


class _Reduce(torch.autograd.Function):
    """Yields the gathered weights. Its backward starts their reduction, and does not wait."""

    @staticmethod
    def forward(ctx: Any, use: _Use, indices: list[int], token: Tensor) -> tuple[Tensor, ...]:
        ctx.use = use
        ctx.set_materialize_grads(False)
        return tuple(use.lease.weights()[index].detach() for index in indices)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None, None]:
        use: _Use = ctx.use
        use.lease.free()
        reductions = use.lease.engine.reductions
        use.terms = gradients if torch.is_grad_enabled() else ()
        synchronize = use.synchronize and reductions.synchronize
        with _torch.without_torch_function():
            plain = [
                None if each is None else _torch.plain_alias(each.to_dense()) for each in gradients
            ]
        use.reduction = reductions.start(use.lease.unit.name, use.parameters, plain, synchronize)
        return None, None, None


class _Deliver(torch.autograd.Function):
    """Runs at the very end of backward, to hand autograd the reduced gradients."""

    @staticmethod
    def forward(ctx: Any, use: _Use, *parameters: Tensor) -> Tensor:
        ctx.use = use
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=use.lease.engine.mesh.device)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        use: _Use = ctx.use
        reduction, terms = use.reduction, use.terms
        use.reduction, use.terms = None, ()
        if reduction is None:
            return None, *[None] * len(use.parameters)
        pairs = zip(use.parameters, use.lease.engine.reductions.averaged(reduction))
        gradients = [None if part is None else p.as_gradient(part) for p, part in pairs]
        for at, term in enumerate(terms):
            if term is not None and term.requires_grad:
                home = layout.home_of(gradients[at])
                with _torch.without_torch_function():
                    gradients[at] = Averaged.apply(term, [gradients[at]], home)  # type: ignore[no-untyped-call]
        return None, *gradients


class _SavedWeight(NamedTuple):
    """What autograd saves in place of a gathered weight, or of a view of one."""

    lease: Lease
    position: int
    shape: torch.Size | None = None  # None for a quantised weight, which is decoded, not viewed.
    stride: tuple[int, ...] = ()
    offset: int | torch.SymInt = 0


# Any other tensor, with its version. A bare tuple, as one is made for every saved activation.
_SavedTensor = tuple[Tensor, int]


def pack(tensor: Tensor) -> _SavedWeight | _SavedTensor:
    if type(tensor) in (Tensor, Gathered) and tensor.layout is torch.strided:
        if found := _freeable.get(_torch.storage_key(tensor)):
            lease, index = found
            if lease.weights()[index].dtype == tensor.dtype:
                offset = tensor.storage_offset()
                return _SavedWeight(lease, index, tensor.shape, tensor.stride(), offset)
    elif found := _freeable.get(id(tensor)):
        return _SavedWeight(*found)
    with _torch.without_torch_function():
        return tensor.detach(), _torch.version(tensor)


def unpack(packed: _SavedWeight | _SavedTensor) -> Tensor:
    if isinstance(packed, _SavedWeight):
        weight = packed.lease.weights()[packed.position]
        if packed.shape is None:
            return packed.lease.unit.parameters[packed.position].decoded(weight)
        return weight.as_strided(packed.shape, packed.stride, packed.offset)
    tensor, version = packed
    if _torch.version(tensor) != version:  # Autograd leaves this check to whoever packs.
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {tuple(tensor.shape)}"
        )
    return tensor
