"""A killed rank is named, mismatched collectives too, and a healthy job exits cleanly."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
import ranks
import torch
from commands import SHARDWEAVE, execute_ranks
from models import Stack, features, mean_square
from on_device import BUDGET, device, mesh_of, moved
from ranks import errors_of, rank
from reference import stepper

import shardweave as sw
from shardweave.comm.endpoint import Endpoint
from shardweave.mesh.parallel_mesh import ParallelMesh


def die_with_work_queued(mode, pipeline, folder):
    mesh, model = mesh_of(pipeline), Stack(4)
    options = {"microbatches": 2, "memory_budget": BUDGET} if mode == "parallelize" else {}
    batch = moved(features(2))
    step = stepper(mode, model, mean_square, batch, mesh, **options)
    for _ in range(3):
        step(batch)
    hardware = ParallelMesh.of(mesh).hardware
    hardware.synchronize()
    if rank() == 1:
        # It lives long enough to report that it has started what the other waits for.
        Endpoint._finish = lambda *_: time.sleep(1.2) or os.kill(os.getpid(), signal.SIGKILL)
    loss = step(batch)
    hardware.synchronize()
    assert loss is None or loss.isnan(), "An aborted step gave a number"
    sw.save(folder / "checkpoint", model)


@pytest.mark.parametrize(
    ("mode", "pipeline"), [("shard", 1), ("parallelize", 1), ("parallelize", 2)]
)
def test_a_killed_rank_is_named_before_any_checkpoint(mode, pipeline, tmp_path):
    job = {"mode": mode, "pipeline": pipeline, "folder": tmp_path}
    survivor, victim = errors_of(2, die_with_work_queued, seconds=90, **job)
    assert victim is None
    assert survivor and survivor.startswith("RankError: Rank 1 died"), survivor
    assert not list(tmp_path.iterdir())


class Forking(Stack):
    def forward(self, x):
        return self.layers[2](self.layers[rank()](x))


def run_different_blocks():
    model = sw.shard(Forking(3), mesh_of())
    with torch.no_grad():
        model(moved(features(2)))
    raise AssertionError("The pass ended with another block's weights")


def test_mismatched_collectives_of_equal_size_are_named():
    for error in errors_of(2, run_different_blocks, seconds=90):
        assert (
            "different paths" in error and "gather layers.0" in error and "gather layers.1" in error
        )


def test_the_doctor_passes_and_every_rank_exits_cleanly(tmp_path):
    stand_in = [sys.executable, Path(ranks.strict.__file__)]
    command = SHARDWEAVE if ranks.backend == "nccl" else stand_in
    uncompiled = {"CXX": "none"} if ranks.backend == "strict" else {}
    flags = "--folder", tmp_path, "--device", device()
    (status, report), other = execute_ranks(
        2, *command, "doctor", *flags, changes=lambda _: uncompiled
    )
    print(report)
    assert (status, other[0]) == (0, 0), report + other[1]
    assert report.count("ok       training") == 2 and "Ranks 0 and 1, within a host" in report
    assert "destroy_process_group" not in report + other[1]
    assert not list(tmp_path.iterdir())
