"""The classes of a sharded model's tensors. `routing` decides what torch's functions do on them."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, SupportsIndex

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.utils.hooks import RemovableHandle

from shardweave import _torch
from shardweave.errors import CaptureError, UsageError
from shardweave.state.tensors import (
    boxes,
    copies,
    cut_operators,
    layout,
    shardwise,
    stages,
    unsharding,
)
from shardweave.state.tensors.dealt import cut_of
from shardweave.state.tensors.layout import HOME, Home
from shardweave.state.tensors.operands import (
    Call,
    is_derived,
    owner_of,
    replaced,
    tensors_in,
)
from shardweave.state.tensors.routing import (
    is_being_compiled,
    refuse_new_layout,
    route,
    substitute_for,
)

_NO_ADDRESS = 1 << 62  # A bit that no real address has set.


class _Routed(Tensor):
    """Every torch function on such a tensor gives what it would on the unsharded tensor."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return route(function, args, kwargs or {}, Unsharded)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickled unsharded and plain, so that the file opens anywhere."""
        with _torch.without_torch_function():
            home: Home = getattr(self, HOME)
            if not is_derived(self):
                stages.warn_of_partial_file(home)
            values = layout.gathered(self, home)
            values = home.encoding.unpack(values) if home.encoding else values
            if isinstance(self, nn.Parameter):
                return nn.Parameter(values, self.requires_grad).__reduce_ex__(protocol)
            return values.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        with torch.no_grad():
            twin = self.clone()
        if isinstance(self, nn.Parameter):
            twin = as_parameter(twin, self.requires_grad)
        memo[id(self)] = twin.requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy(own_attributes(self), memo))
        if self.is_leaf and self.grad is not None:
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin


class Unsharded(_Routed):
    """An unsharded result, equal on all ranks. If it is a view, edits reach the tensor that it views.

    It has a replicated DTensor's `full_tensor` and `to_local`, which programs call on norms.
    """

    is_derived = True

    def full_tensor(self, **_: object) -> Tensor:
        with _torch.without_torch_function():
            return self.as_subclass(Tensor)

    to_local = full_tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.full_tensor())

    def __format__(self, spec: str) -> str:
        return format(self.full_tensor(), spec)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        with _torch.without_torch_function():
            _torch.set_data(self, value)


def _refuse_capture_of_gradient(parameter: Tensor) -> None:
    if _torch.is_in_fake_tracing():
        raise CaptureError(f"it uses the .grad of {getattr(parameter, HOME).name}")


class _Stored(_Routed):
    """A parameter, a gradient, or a tensor that is laid out as one."""

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if not self.dim() else object.__format__(self, spec)

    @property
    def grad(self) -> Tensor | None:
        if owner := owner_of(self):
            _refuse_capture_of_gradient(self)
            owner.settle_gradient(keep=True)
        gradient = _torch.gradient_of(self)
        if gradient is not None and layout.home_of(self) and not layout.home_of(gradient):
            with _torch.without_torch_function():
                if not shardwise.are_alike(gradient, self):  # Its local tensor is no shard of ours.
                    return gradient
                gradient = layout.stored_like(_torch.local_tensor(gradient), self)
            _torch.set_gradient(self, gradient)
        return gradient

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if owner := owner_of(self):
            _refuse_capture_of_gradient(self)
            owner.settle_gradient(keep=False)
        with _torch.without_torch_function():
            if value is not None and value.shape == self.shape and layout.home_of(self):
                value = self._laid_out(value)
            _torch.set_gradient(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        """What the hook returns may be unsharded, as the product with a mask is."""

        def laid_out(gradient: Tensor) -> Tensor | None:
            changed = hook(gradient)
            if changed is None or not isinstance(gradient, _Stored):
                return changed
            with _torch.without_torch_function():
                return gradient._laid_out(changed)

        if _torch.is_capturing() and (stand_in := substitute_for(self)) is not None:
            return stand_in.register_hook(hook)  # type: ignore[no-any-return]
        with _torch.without_torch_function():
            return Tensor.register_hook(self, laid_out)  # type: ignore[no-untyped-call, no-any-return]

    @property
    def data(self) -> Tensor:
        if (substitute := substitute_for(self)) is not None:
            return substitute.data
        with _torch.without_torch_function():
            return layout.stored_like(_torch.local_tensor(self).detach(), self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if (substitute := substitute_for(self)) is not None:
            substitute.data = value
            return
        owner, home = owner_of(self), getattr(self, HOME)
        with _torch.without_torch_function():
            if home.encoding and not Call.is_stored(value):
                value = packed(value, home)
            if value.shape == self.shape:
                _torch.set_data(self, self._laid_out(value))
                copies.forget(self)
                if owner and not Call.is_stored(value):
                    copies.note(self, home.name, value)
            elif owner:
                owner.resize(unsharding.unshard(value, home) if Call.is_stored(value) else value)
            else:
                raise UsageError(
                    f"A sharded tensor made from {home.name} cannot take data of another shape. "
                    "Make a new tensor instead."
                )

    def _laid_out(self, value: Tensor) -> Tensor:
        """`value`, of the same shape, stored as this tensor is."""
        home: Home = getattr(self, HOME)
        if Call.is_stored(value):
            if shardwise.are_alike(value, self):
                if type(value) is type(self) and layout.home_of(value):
                    return value
                return layout.stored_like(_torch.local_tensor(value), self)
            value = unsharding.unshard(value, layout.home_of(value) or home)
        elif not is_derived(value):
            layout.require_same([value], home)
        part = layout.own_part(value.detach(), self, home)
        return layout.stored_like(part.clone(memory_format=torch.contiguous_format), self)


class Sharded(_Stored, DTensor):
    """A DTensor, of which each rank holds its part."""

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        """DTensor's own takes the gradient to be equal on all ranks, and so would not average it."""
        if cut_of(self):
            return self._joined(grad_placements)
        home = layout.home_of(self)
        if home and grad_placements is None and torch.is_grad_enabled() and not is_being_compiled():
            with _torch.without_torch_function():
                if self.requires_grad and unsharding.is_laid_out_as_ours(self, home):
                    substitute = substitute_for(self)
                    return unsharding.unshard(self, home) if substitute is None else substitute
        return super().full_tensor(grad_placements=grad_placements)

    def _joined(self, grad_placements: Any = None) -> Tensor:
        """`full_tensor` of one that is cut along the tensor axis."""
        home = layout.home_of(self)
        if home is None or grad_placements is not None or is_being_compiled():
            raise cut_operators.refusal("This form of full_tensor()", home)
        with _torch.without_torch_function():
            substitute = substitute_for(self)
            return unsharding.unshard(self, home) if substitute is None else substitute

    def to_local(self, *, grad_placements: Any = None) -> Tensor:
        if not cut_of(self) or not torch.is_grad_enabled():
            return super().to_local(grad_placements=grad_placements)
        if grad_placements is not None:
            raise cut_operators.refusal("This form of to_local()", layout.home_of(self))
        with _torch.without_torch_function():
            local: Tensor = cut_operators.LocalPart.apply(self)  # type: ignore[no-untyped-call]
        return local

    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        **options: Any,
    ) -> DTensor:
        """One that is cut goes by way of the whole tensor."""
        if not cut_of(self):
            return super().redistribute(device_mesh, placements, **options)
        if device_mesh in (None, self.device_mesh) and tuple(placements or ()) == self.placements:
            return self
        everywhere = [Replicate()] * self.device_mesh.ndim
        whole = DTensor.from_local(self._joined(), self.device_mesh, everywhere)
        return whole.redistribute(device_mesh, placements, **options)

    # Torch's distributed checkpoints, and ours, ask these three where a rank's values belong.

    def __create_write_items__(self, fqn: str, object: Any) -> Any:
        if cut_of(self):
            return boxes.write_items(self, fqn)
        return super().__create_write_items__(fqn, object)

    def __create_chunk_list__(self) -> Any:
        return boxes.chunks(self) if cut_of(self) else super().__create_chunk_list__()  # type: ignore[no-untyped-call]

    def __get_tensor_shard__(self, index: Any) -> Any:
        if cut_of(self):
            return boxes.values_at(self, index.offset)
        return super().__get_tensor_shard__(index)  # type: ignore[no-untyped-call]

    def data_ptr(self) -> int:
        """It tells tensors apart, but is no address: native code would read past the shard."""
        local = _torch.local_tensor(self)
        return (local.data_ptr() or id(local)) | _NO_ADDRESS

    def storage(self) -> NoReturn:
        home = layout.home_of(self)
        raise UsageError(
            f"{home.name if home else 'This tensor'} is sharded, so no rank has its memory. To "
            "write it with safetensors or the like, take it from full_state_dict(model)."
        )

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """torch does not pass this method to `__torch_function__`."""
        if home := layout.home_of(self):
            refuse_new_layout("set_", home)
        return super().set_(*args, **kwargs)

    def share_memory_(self) -> "Sharded":
        _torch.local_tensor(self).share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(_torch.local_tensor(self).is_shared())

    @staticmethod
    def __tensor_unflatten__(*arguments: Any) -> Tensor:
        """A compiler must get back the class that it took apart. With no `Home` it is not routed."""
        tensor: Tensor = DTensor.__tensor_unflatten__(*arguments)
        tensor.__class__ = Sharded
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """What autograd computes, such as a sum of two gradients, must have this class too."""
        home = next(filter(None, map(layout.home_of, tensors_in(args))), None)
        if any(map(cut_of, tensors_in(args))):
            return cut_operators.run(op, args, kwargs or {}, home, Sharded)
        # In torch 2.9 a view must have its base's class, and DTensor makes only its own.
        bases: list[Tensor] = [t for t in tensors_in(args) if op.is_view and type(t) is Sharded]
        try:
            for base in bases:
                base.__class__ = DTensor
            result = super().__torch_dispatch__(op, types, args, kwargs)  # type: ignore[no-untyped-call]
        except RuntimeError as error:
            if home is None or "mixed torch.Tensor and DTensor" not in str(error):
                raise
            raise UsageError(
                f"{op} got a sharded tensor made from {home.name} by a way that hides it, as "
                "torch.func's transforms do. Pass unsharded tensors, from full_state_dict(model)."
            ) from error
        finally:
            for base in bases:
                base.__class__ = Sharded
        for tensor in (each for each in tensors_in(result) if type(each) is DTensor):
            if home is None:
                tensor.__class__ = Sharded
            elif unsharding.is_laid_out_as_ours(tensor, home):
                tensor.__class__ = Sharded
                setattr(tensor, HOME, home)
        return result


class Replicated(_Stored):
    """A tensor that the wrap policy leaves replicated, and that is no DTensor."""

    @property
    def _local_tensor(self) -> Tensor:
        return _torch.plain_alias(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._local_tensor)


_torch.allow_foreach([Sharded, Replicated, Unsharded])
_torch.keep_copied_gradients_sharded()


def as_parameter(stored: Tensor, requires_grad: bool) -> nn.Parameter:
    parameter: nn.Parameter = _torch.as_parameter(stored.requires_grad_(requires_grad))
    return parameter


def own_attributes(tensor: Tensor) -> dict[str, object]:
    """Those that the user, or a library of theirs, has put on the tensor."""
    return {
        key: value
        for key, value in vars(tensor).items()
        if not key.startswith("_shardweave") and key != "_is_param"
    }


def packed(value: Tensor, home: Home) -> Tensor:
    """A quantised `value` as the bytes that the parameter stores."""
    assert home.encoding is not None
    if not home.encoding.fits(value):
        raise UsageError(
            f"{home.name} is quantised, and takes only a tensor that is quantised in the same way. "
            "Assign a new parameter to its module instead."
        )
    return home.encoding.pack(value)


def _unsharded_arguments(arguments: tuple[object, ...]) -> tuple[object, ...]:
    """Gather for a custom autograd function, which hides its arguments from `__torch_function__`."""

    def unsharded(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, _Stored) or is_being_compiled():
            return tensor
        substitute = substitute_for(tensor)
        if substitute is not None:
            return substitute
        with _torch.without_torch_function():
            home: Home = getattr(tensor, HOME)
            values = unsharding.unshard(tensor, home)
            return home.encoding.unpack(values) if home.encoding else values

    if any(isinstance(argument, _Stored) for argument in arguments):
        return tuple(replaced(argument, unsharded) for argument in arguments)
    return arguments


_torch.convert_custom_function_arguments(_unsharded_arguments)
