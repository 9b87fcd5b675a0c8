"""Meshes and twins on whichever device the run was asked for."""

import ranks
import strict
import torch.distributed as dist
from reference import Twins

import shardweave as sw
from shardweave.capture.batches import map_tensors
from shardweave.mesh.parallel_mesh import ParallelMesh

BUDGET = "4GiB"  # Ranks that share a GPU each see all of it.


def device():
    return "cuda" if ranks.backend == "nccl" else "cpu"


def mesh_of(pipeline=1, replicate=1, **options):
    mesh = sw.init(pipeline=pipeline, replicate=replicate, device=device(), **options)
    if (everyone := ParallelMesh.of(mesh).everyone).size > 1:
        expected = dist.ProcessGroupNCCL if ranks.backend == "nccl" else strict.Backend
        assert type(everyone.backend) is expected, "NCCL was never used"
    return mesh


def moved(batch):
    return map_tensors(lambda tensor: tensor.to(device()), batch)


def twins_of(mode, model, loss_fn, batch, mesh=None, **options):
    mesh = mesh or mesh_of()  # First, since it chooses the GPU.
    if mode == "parallelize":
        options = {"memory_budget": BUDGET, **options}
    return Twins(mode, model.to(device()), loss_fn, moved(batch), mesh, **options)
