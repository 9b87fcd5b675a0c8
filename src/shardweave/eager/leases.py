"""A unit, gathered for one use, and its place in autograd's graph.

Freeing never invalidates a tensor. Autograd is handed a claim in place of each weight it saves,
and the engine merely drops its references; a claim gathers again when backward presents it.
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

# The gathered weights that may be freed, by storage, and the quantised ones by `id`.
_claimable: dict[int, tuple["Lease", int]] = {}


class Lease:
    """It lives for as long as autograd holds a claim on it."""

    def __init__(self, engine: "Engine", unit: Unit, wholes: list[Tensor] | None = None) -> None:
        self.engine, self.unit = engine, unit
        self.awaited = set(unit.modules)
        self._wholes = wholes
        self._tracked: dict[int, Tensor] = {}
        self._shown: dict[tuple[int, bool], Tensor] = {}
        self._aliases: dict[int, list[Tensor]] = defaultdict(list)
        self._claims: list[int] = []

    def wholes(self) -> list[Tensor]:
        if self._wholes is None:
            self._wholes = self.engine.fetch(self.unit)
        return self._wholes

    def open(self) -> None:
        self._versions = list(map(_torch.version, self.wholes()))
        for index, whole in enumerate(self.wholes()):
            if whole.numel():
                self._offer(_torch.storage_key(whole), index)

    def _offer(self, key: int, index: int) -> None:
        if self.unit.parameters[index].split and self.unit.reshard is not False:
            _claimable[key] = self, index
            self._claims.append(key)

    def read(self, index: int) -> Tensor:
        """What the module sees."""
        self._keep_edit(index)
        parameter = self.unit.parameters[index]
        key = index, torch.is_grad_enabled() and parameter.is_trained
        if key not in self._shown:
            if parameter.encoding:
                self._shown[key] = parameter.decoded(self.wholes()[index])
                self._offer(id(self._shown[key]), index)
            else:
                whole = self.tracked(index) if key[1] else self.wholes()[index].detach()
                self._shown[key] = Gathered.of(whole, parameter, self._aliases[index])
        return self._shown[key]

    def tracked(self, index: int) -> Tensor:
        """The whole weight, whose gradient is reduced together with the others of its unit."""
        if index not in self._tracked:
            parameters = self.unit.parameters
            trained = [
                at for at, p in enumerate(parameters) if p.is_trained and at not in self._tracked
            ]
            use = _Use(self, [parameters[at] for at in trained])
            with _torch.plainly():
                if use.synchronize:
                    token = _Deliver.apply(use, *(parameter.tensor for parameter in use.parameters))  # type: ignore[no-untyped-call]
                    _torch.run_last_in_backward(token.grad_fn)
                else:  # No gradient arrives through autograd, so the parameters' hooks must not fire.
                    token = torch.empty(0, requires_grad=True, device=self.engine.mesh.device)
                self._tracked.update(zip(trained, _Reduce.apply(use, trained, token)))  # type: ignore[no-untyped-call]
        return self._tracked[index]

    def _keep_edit(self, index: int) -> None:
        whole, aliases = self.wholes()[index], self._aliases[index]
        counted = _torch.version(whole) + sum(map(_torch.version, aliases))
        if counted != self._versions[index]:
            self._versions[index] = counted
            gathered.keep_edit(self.unit.parameters[index], whole, self.engine.mesh)
            self._versions[index] = _torch.version(whole) + sum(map(_torch.version, aliases))

    def close(self, keep_edits: bool) -> None:
        for key in self._claims:
            _claimable.pop(key, None)
        try:
            for index in sorted({index for index, _ in self._shown}) if keep_edits else ():
                self._keep_edit(index)
        finally:
            self._tracked, self._shown, self._aliases = {}, {}, defaultdict(list)

    def free(self) -> None:
        self._wholes = None


class _Use:
    """What the two autograd nodes of a lease share."""

    def __init__(self, lease: Lease, parameters: Sequence[Parameter]) -> None:
        self.lease, self.parameters = lease, parameters
        self.synchronize = lease.engine.reductions.synchronize
        self.reduction: transfer.Reduction | None = None
        self.terms: Sequence[Tensor | None] = ()  # This rank's gradients, under `create_graph`.


class _Reduce(torch.autograd.Function):
    """Yields the whole weights. Its backward starts their reduction, and does not wait."""

    @staticmethod
    def forward(ctx: Any, use: _Use, indices: list[int], token: Tensor) -> tuple[Tensor, ...]:
        ctx.use = use
        ctx.set_materialize_grads(False)
        return tuple(use.lease.wholes()[index].detach() for index in indices)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None, None]:
        use: _Use = ctx.use
        use.lease.free()
        reductions = use.lease.engine.reductions
        use.terms = gradients if torch.is_grad_enabled() else ()
        synchronize = use.synchronize and reductions.synchronize
        with _torch.plainly():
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
                with _torch.plainly():
                    gradients[at] = Averaged.apply(term, [gradients[at]], home)  # type: ignore[no-untyped-call]
        return None, *gradients


class _Claim(NamedTuple):
    lease: Lease
    position: int
    geometry: tuple[Any, ...] | None  # None for a quantised weight as a whole.


def pack(tensor: Tensor) -> Any:
    if type(tensor) in (Tensor, Gathered) and tensor.layout is torch.strided:
        claimed = _claimable.get(_torch.storage_key(tensor))
        if claimed and claimed[0].wholes()[claimed[1]].dtype == tensor.dtype:
            return _Claim(*claimed, (tensor.shape, tensor.stride(), tensor.storage_offset()))
    elif claimed := _claimable.get(id(tensor)):
        return _Claim(*claimed, None)
    with _torch.plainly():
        return tensor.detach(), _torch.version(tensor)


def unpack(packed: Any) -> Tensor:
    if isinstance(packed, _Claim):
        whole = packed.lease.wholes()[packed.position]
        if packed.geometry is None:
            return packed.lease.unit.parameters[packed.position].decoded(whole)
        return whole.as_strided(*packed.geometry)
    tensor: Tensor = packed[0]
    if _torch.version(tensor) != packed[1]:  # Autograd leaves this check to whoever packs.
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {tuple(tensor.shape)}"
        )
    return tensor
