"""One parameter of a sharded model, under however many names."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardweave import _torch
from shardweave.comm.fabric import Fabric
from shardweave.comm.packing import Split
from shardweave.sharding import optimizers
from shardweave.wrap.precision import Precision

Slot = tuple[nn.Module, str]


@dataclass(eq=False)
class Parameter:
    names: tuple[str, ...]
    slots: tuple[Slot, ...]
    tensor: nn.Parameter
    shape: tuple[int, ...]
    split: Split | None  # None where every rank holds it whole.
    precision: Precision
    plain: bool  # Ignored by the policy, so not a DTensor.
    holders: tuple[int, ...] = (0,)  # The pipeline ranks that store it.

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def local(self) -> Tensor:
        return _torch.local_tensor(self.tensor)

    @property
    def compute_dtype(self) -> torch.dtype:
        wanted = self.precision.param
        return wanted if wanted and self.tensor.is_floating_point() else self.tensor.dtype

    @property
    def reduce_dtype(self) -> torch.dtype:
        return self.precision.reduce or self.tensor.dtype

    def put(self, value: Tensor | None) -> None:
        """Show `value` under all of this parameter's names."""
        for module, attribute in self.slots:
            _torch.parameter_slots(module)[attribute] = value

    def own_part(self, whole: Tensor, fabric: Fabric) -> Tensor:
        return self.split.part(whole, fabric.place.shard) if self.split else whole

    def store(self, local: Tensor | None, fabric: Fabric) -> None:
        """Become this rank's shard, or with None leave the model."""
        old = self.tensor
        if local is None:
            data = torch.empty(self.shape, dtype=old.dtype, device="meta")
        elif self.plain or fabric.data_mesh is None:
            data = local
        else:
            placements = [
                Shard(self.split.dim) if role == "shard" and self.split else Replicate()
                for role in fabric.data_roles
            ]
            strides = tuple(
                math.prod(max(n, 1) for n in self.shape[d + 1 :]) for d in range(len(self.shape))
            )
            data = DTensor.from_local(
                local, fabric.data_mesh, placements, shape=torch.Size(self.shape), stride=strides
            )
        self.tensor = nn.Parameter(data, old.requires_grad)
        vars(self.tensor).update({**vars(old), **vars(self.tensor)})
        before, after = _torch.gradient_hooks(old)
        for hook in before:
            self.tensor.register_hook(hook)
        for hook in after:
            self.tensor.register_post_accumulate_grad_hook(hook)
        optimizers.retire(old, self.name)
        self.put(None if local is None else self.tensor)

    def as_gradient(self, local: Tensor) -> Tensor:
        # A view would keep its whole bucket alive, and as a DTensor could not be deep-copied.
        is_view = local.untyped_storage().nbytes() != local.nbytes
        return _torch.wrap_like(local.to(self.tensor.dtype, copy=is_view), self.tensor)

    def accumulate(self, local: Tensor) -> None:
        """Add this rank's part of a reduced gradient to `.grad`."""
        if any(_torch.gradient_hooks(self.tensor)):
            torch.autograd.backward(self.tensor, self.as_gradient(local))
        elif self.tensor.grad is None:
            self.tensor.grad = self.as_gradient(local)
        else:
            _torch.local_tensor(self.tensor.grad).add_(local)
