"""The doctor's last check: a few real steps, beside the same steps in one process."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardweave.api import parallelize
from shardweave.cli.doctor.findings import Finding, Status
from shardweave.mesh import data_rank, init
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.state.state_dicts import full_state_dict

_STEPS, _ROWS, _WIDTH, _BLOCKS = 3, 4, 64, 4
_TOLERANCE = 1e-4  # Of the largest weight. Rounding in fp32 gives a hundredth of that.


class _Block(nn.Module):
    """A small residual block, with both matrix and vector parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + functional.gelu(self.linear(self.norm(x)))


def _loss(model: nn.Module, batch: Tensor) -> Tensor:
    return functional.mse_loss(model(batch), batch.flip(1))


def _largest_error(mesh: ParallelMesh, pipeline: int) -> float:
    """The largest relative error of any loss or final weight. A NaN counts as 1."""
    device_mesh = init(pipeline=pipeline, device=mesh.device)
    index, count = data_rank(device_mesh)
    torch.manual_seed(0)
    reference = nn.Sequential(*(_Block() for _ in range(_BLOCKS)))  # It stays on the CPU.
    model, batches = copy.deepcopy(reference), torch.randn(_STEPS, count, _ROWS, _WIDTH)
    compiling = all(mesh.control.share("checking the hosts", mesh.hardware.has_compiler()))
    step = parallelize(
        model, _loss, batches[0, index], device_mesh, microbatches=2, compile=compiling
    )
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, reference)]
    errors = []
    for batch in batches:
        expected = _loss(reference, batch.flatten(0, 1))
        expected.backward()
        errors.append((step(batch[index]).cpu() / expected.detach() - 1).abs())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    state = full_state_dict(model)
    for name, weight in reference.state_dict().items():
        errors.append((state[name] - weight).abs().max() / weight.abs().max())
    return float(torch.stack(errors).nan_to_num(nan=1.0).max())


def check(mesh: ParallelMesh) -> Iterator[Finding]:
    ranks = len(mesh.control.ranks)
    pipeline_sizes = {"Sharded": 1}
    if ranks % 2 == 0:
        pipeline_sizes["As a pipeline"] = 2
    for name, pipeline in pipeline_sizes.items():
        error = mesh.control.fold("checking the hosts", _largest_error(mesh, pipeline), max)
        text = f"{name}, {_STEPS} steps differ from one process's by {error:.1e}."
        if error <= _TOLERANCE:
            yield Finding("training", Status.OK, text)
        else:
            remedy = (
                "Unset any variable that forces TF32. Then run this on each host alone to find the "
                "faulty device, or with NCCL_P2P_DISABLE=1 to rule out direct copies between GPUs."
            )
            yield Finding("training", Status.FAILED, text, remedy)
