"""Whatever goes wrong on one rank, every other gets an error that says what."""

import os
import signal
import time
import warnings

import pytest
import ranks
import torch
import torch.distributed as dist
from models import Stack, features, mean_square
from ranks import errors_of, on_ranks, rank, run_fresh
from reference import MODES, Twins, stepper
from torch import nn

import shardweave as sw
from shardweave.checkpoint import files
from shardweave.comm import watchdog
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.runtime.interpreter import Interpreter

pytestmark = pytest.mark.usefixtures("both_backends")
both_ways = pytest.mark.parametrize("mode", MODES)


def break_rank(mode, victim, fault, pipeline=1):
    """Take a good step, and then make the rank `victim` raise, die or stall in the next."""
    mesh = sw.init(pipeline=pipeline, device="cpu")
    model, options = Stack(3), {"microbatches": 2, "schedule": "1f1b"} if pipeline > 1 else {}
    step = stepper(mode, model, mean_square, features(2), mesh, **options)
    step(features(2))
    sw.init(pipeline=pipeline, device="cpu", timeout=3 if fault == "stall" else 600)
    compute, naps = Interpreter._on_part, [6]

    def strike(*_):
        if fault == "raise":
            raise ZeroDivisionError("no luck")
        if fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        while naps:
            time.sleep(naps.pop())
        return compute(*_) if mode == "parallelize" else None

    if rank() == victim and mode == "shard":
        model.layers[1].register_forward_pre_hook(strike)
    elif rank() == victim:
        Interpreter._on_part = strike
    for _ in range(3):
        step(features(2))


@pytest.mark.parametrize(
    ("mode", "pipeline", "victim"), [("shard", 1, 0), ("parallelize", 1, 1), ("parallelize", 3, 2)]
)
def test_a_death_is_reported_everywhere(mode, pipeline, victim):
    errors = errors_of(3, break_rank, mode=mode, victim=victim, fault="die", pipeline=pipeline)
    assert errors.pop(victim) is None
    assert all(error.startswith(f"RankError: Rank {victim} died") for error in errors), errors
    assert not any("threading.py" in error for error in errors)


def test_an_exception_is_reported_with_stage_and_micro_batch():
    *others, own = errors_of(3, break_rank, mode="parallelize", victim=2, fault="raise", pipeline=3)
    assert own.endswith("ZeroDivisionError: no luck\n")
    for error in others:
        assert "Rank 2 raised ZeroDivisionError: no luck" in error
        assert "F of layers.2 (stage 2, micro-batch 0)" in error


@pytest.mark.exhaustive_unless(both_backends="strict", mode="parallelize")
@pytest.mark.exhaustive_unless(both_backends="gloo", mode="shard")
@both_ways
def test_a_stall_is_reported_with_its_place(mode):
    for error in errors_of(2, break_rank, mode=mode, victim=1, fault="stall"):
        assert "Rank 1 stalled" in error
        assert ("time.sleep(naps.pop())" if mode == "shard" else "rank 1: F of layers.0") in error


class Optional(Stack):
    def __init__(self):
        super().__init__(2)
        self.encoder, self.twin = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return super().forward(self.twin(x) if rank() else self.encoder(x))


def diverge():
    mesh = sw.init(device="cpu")
    wrap = sw.wrap.by_name(["encoder", "twin"])
    step = stepper("shard", Optional(), mean_square, features(2), mesh, wrap=wrap)
    step(features(2))


def test_different_paths_of_equal_size_never_swap_data():
    for error in errors_of(2, diverge):
        assert "different paths" in error and "encoder" in error and "rank 0" in error


def skip_a_block_that_was_fetched_ahead():
    model = Stack(4)
    step = stepper("shard", model, mean_square, features(2), sw.init(device="cpu"))
    step(features(2))
    if rank():
        model.layers[3].forward = lambda x: x
    step(features(2))


def test_a_block_that_one_rank_skips_is_named_at_once():
    for error in errors_of(2, skip_a_block_that_was_fetched_ahead, seconds=30):
        assert "different paths" in error and "layers." in error


def ask_for_state_alone(mode):
    model = Stack(2)
    step = stepper(mode, model, mean_square, features(2), sw.init(device="cpu"))
    if rank():
        step(features(2))
    else:
        sw.full_state_dict(model)


@both_ways
def test_full_state_on_one_rank_while_the_other_trains(mode):
    for error in errors_of(2, ask_for_state_alone, mode=mode):
        assert "collecting the full state dict" in error
        assert (
            "gather layers.0" if mode == "shard" else "rank 1 is starting a training step"
        ) in error


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        (
            "model",
            r"parameters > layers\.0\.down\.bias > shape: rank 0 has \(8,\), rank 1 has \(9,\)",
        ),
        ("policy", r"wrap policy > layers\.0\.down\.bias > unit"),
        ("options", "options > microbatches: rank 0 has 1, rank 1 has 2"),
        ("bad input", "microbatches=0"),
    ],
)
@on_ranks(2)
def test_disagreements_show_at_the_start(difference, message):
    ours = difference if rank() else None
    model = Stack(2, width=9 if ours == "model" else 8)
    options = {
        "wrap": sw.wrap.by_name([]) if ours == "policy" else "auto",
        "microbatches": {"options": 2, "bad input": 0}.get(ours, 1),
    }
    with pytest.raises(sw.ShardweaveError, match=message.replace(r"down\.bias", r"\w+\.\w+")):
        stepper("parallelize", model, mean_square, features(2), sw.init(device="cpu"), **options)
    torch.manual_seed(0)
    Twins("parallelize", Stack(1), mean_square, features(4)).check()


def save_while_the_store_freezes(folder):
    model = sw.shard(torch.nn.Linear(4, 4), sw.init(device="cpu", timeout=3))
    if rank() == 0:  # It hosts the store, which then neither answers nor hangs up.
        # To this thread: a signal to the process would let it run on for a moment.
        files.commit = lambda *_: signal.raise_signal(signal.SIGSTOP)
    sw.save(folder / "checkpoint", model)


def test_a_save_gives_up_on_a_silent_store(tmp_path):
    passed, text = run_fresh(
        2, save_while_the_store_freezes, seconds=30, after_failure=0, folder=tmp_path
    )[1]
    assert not passed
    assert "the rendezvous store does not answer" in text


def step_while_the_first_host_freezes():
    model = sw.shard(torch.nn.Linear(4, 4), sw.init(device="cpu"))
    sw.init(device="cpu", timeout=4)
    if rank() == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    model(torch.ones(4))


def test_the_watchdog_outlives_a_silent_store():
    error = errors_of(2, step_while_the_first_host_freezes, seconds=40, after_failure=0)[1]
    assert "Rank 1 waited more than 4 s for gather" in error
    assert "the rendezvous store does not answer" in error


def open_a_communicator_alone(fault):
    parallel_mesh = ParallelMesh.of(sw.init(device="cpu"))
    sw.init(device="cpu", timeout=3 if fault == "stalled" else 600)
    if rank() == 1 and fault == "stalled":
        time.sleep(30)
    elif rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    parallel_mesh.communicator("late", [0, 1])


@pytest.mark.parametrize("fault", ["died", "stalled"])
def test_a_fault_is_reported_while_connecting(fault):
    error = errors_of(2, open_a_communicator_alone, seconds=25, after_failure=0, fault=fault)[0]
    assert error.startswith(f"RankError: Rank 1 {fault}")
    assert "waiting for a connection" in error


def run_out_of_data(mode):
    step = stepper(mode, Stack(1), mean_square, features(2), sw.init(device="cpu"))
    for _ in range(2 - rank()):
        step(features(2))
    dist.barrier()


def test_a_rank_in_its_own_barrier_is_named_on_both_sides():
    mode = "shard" if ranks.backend == "gloo" else "parallelize"
    for error in errors_of(2, run_out_of_data, seconds=30, mode=mode):
        assert "rank 1 is in torch.distributed.barrier, which rank 0 has not called" in error
        assert "(`dist.barrier()`)" in error


def wait_for_a_broadcast():
    model = sw.shard(Stack(1), sw.init(device="cpu"))
    watchdog._SUSPICIOUS_SECONDS = 1
    if rank():
        dist.broadcast(torch.ones(1), 0)
        return model(features(2)).tolist()

    def relent(message, *_):
        said.append(str(message))
        dist.broadcast(torch.ones(1), 0)

    said = []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = relent
        model(features(2)).tolist()
    return said


def test_a_wait_that_may_yet_end_warns_with_both_places():
    (_, (warning,)), (passed, _) = run_fresh(2, wait_for_a_broadcast, seconds=30)
    assert passed and "rank 1, which is in torch.distributed.broadcast" in warning
    assert "waiting for" in warning and "(`dist.broadcast(torch.ones(1), 0)`)" in warning
