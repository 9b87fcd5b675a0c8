"""A steady step never waits for the device, and holds the memory that its plan says."""

import contextlib
import math

import models
import pytest
import ranks
import torch
from models import Language, next_token, tokens
from on_device import BUDGET, device, mesh_of, moved
from ranks import on_ranks
from reference import sgd, stepper
from torch.overrides import TorchFunctionMode

import shardweave as sw
from shardweave import _torch
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.passes import embeddings

_READS = ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__")
_SIZED_BY_VALUES = ("nonzero", "unique", "bincount", "masked_select")


class HostReads(TorchFunctionMode):
    """Notes the calls that would stop a GPU's host."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        # Bytes are what the host keeps of a batch, for its checksum, and of a random state.
        is_read = name in _READS and args[0].dtype is not torch.uint8
        if is_read or any(part in name for part in _SIZED_BY_VALUES):
            self.seen.append(name)
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def host_syncs(hardware):
    """Yields a list, which ends with an entry for each. On a GPU, the first one raises."""
    if ranks.backend == "nccl":
        with pytest.MonkeyPatch.context() as patch:
            seen = []
            patch.setattr(torch.cuda, "synchronize", lambda *_: seen.append("device"))
            patch.setattr(torch.cuda.Event, "synchronize", lambda _: seen.append("event"))
            torch.cuda.set_sync_debug_mode("error")
            try:
                yield seen
            finally:
                torch.cuda.set_sync_debug_mode("default")
    else:
        before = hardware.host_waits
        with HostReads() as reads:
            yield reads.seen
        reads.seen += ["synchronize"] * (hardware.host_waits - before)


@pytest.mark.parametrize(
    "layout", [(1, 1, 1, 1), (1, 1, 2, 1), (2, 1, 1, 1), (1, 2, 2, 1), (1, 1, 1, 2)], ids=str
)
@on_ranks(lambda case: math.prod(case["layout"]))
def test_no_host_sync(layout):
    mesh = mesh_of(*layout[:2], tensor=layout[3])
    rows = embeddings.SMALLEST_TABLE_BYTES // 64  # On a CPU, a table to fetch rows from.
    model, own_loss, batch_of = models.decoder(2, vocab_size=rows, attention_dropout=0.1)

    def loss_fn(model, batch):
        weights = torch.tensor([0.5, 0.5], device=batch["labels"].device)
        return (own_loss(model, batch) * weights).sum(), (batch["labels"] > 0).sum()

    options = {"microbatches": 2, "schedule": "zbv", "memory_budget": BUDGET}
    step = stepper("parallelize", model, loss_fn, batch_of(2), mesh, **options)
    optimizer, batches = sgd(model.parameters()), [batch_of(2), moved(batch_of(2))]

    def train():
        for batch in batches:
            loss = step(batch)
            sw.clip_grad_norm_(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return loss

    train()
    hardware = ParallelMesh.of(mesh).hardware
    with host_syncs(hardware) as seen:
        loss = train()
    assert not seen, seen
    with contextlib.suppress(RuntimeError), host_syncs(hardware) as seen:
        float(loss)
        assert ranks.backend != "nccl"
    assert len(seen) == (ranks.backend != "nccl")  # So the count can fail.


def peak_of(depth, layout, precision=None, width=128, **options):
    """Measured and predicted bytes of the fullest rank, and this rank's share of the weights."""
    mesh = mesh_of(*layout[:2])
    model, batch = Language(depth, width, vocabulary=256), tokens(4, length=33)
    options |= {
        "microbatches": 2,
        "schedule": "zbv",
        "memory_budget": BUDGET,
        "precision": precision,
    }
    step = stepper("parallelize", model, next_token, batch, mesh, **options)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def train():
        step(batch)
        optimizer.step()
        optimizer.zero_grad()

    train()
    parallel_mesh = ParallelMesh.of(mesh)
    stored = sum(_torch.local_tensor(parameter).nbytes for parameter in model.parameters())
    measured = parallel_mesh.control.fold(
        "testing", 3 * stored + parallel_mesh.hardware.peak_bytes(train), max
    )
    return measured, step.plan, stored


CASES = {
    "alone, bf16": ((1, 1, 1), {"precision": sw.Precision(torch.bfloat16)}),
    "freed": ((1, 1, 2), {"reshard_after_forward": True}),
    "kept, bf16": (
        (1, 1, 2),
        {"reshard_after_forward": False, "precision": sw.Precision(torch.bfloat16)},
    ),
    "unpacked": ((1, 1, 2), {"reshard_after_forward": True, "width": 512}),
    "replicated": ((1, 2, 1), {}),
    "hybrid": ((1, 2, 2), {"reshard_after_forward": True}),
    "zbv": ((2, 1, 2), {}),
}


@pytest.mark.parametrize("name", CASES)
@on_ranks(lambda case: math.prod(CASES[case["name"]][0]))
def test_live_bytes_are_as_predicted(name):
    layout, options = CASES[name]
    measured, plan, _ = peak_of(4, layout, **options)
    assert measured == pytest.approx(plan.prediction.peak_bytes, rel=0.05), f"{measured}\n{plan}"


@on_ranks(2)
def test_what_is_gathered_does_not_grow_with_depth():
    def beyond_shards(depth):
        mesh, model = mesh_of(), models.Stack(depth, width=128)
        sw.shard(model, mesh)
        batch = models.features(1, width=128).to(device())

        def train():
            models.mean_square(model, batch).backward()

        def peak():
            model.zero_grad()
            return ParallelMesh.of(mesh).hardware.peak_bytes(train)

        train()
        gradients = sum(parameter.to_local().nbytes for parameter in model.parameters())
        # On a busy CPU, about one step in thirty shows one more bucket, at any depth.
        return min(peak() for _ in range(3)) - gradients

    block = sum(parameter.nbytes for parameter in models.Block(128).parameters())
    assert beyond_shards(24) - beyond_shards(6) < block  # Activations grow a little.


@on_ranks(2)
def test_a_planned_steps_buffers_do_not_grow_with_depth():
    def beyond_shards(depth):
        mesh, model = mesh_of(), models.Stack(depth, width=128)
        batch, parallel_mesh = models.features(1, width=128), ParallelMesh.of(mesh)
        block = sum(parameter.nbytes for parameter in model.layers[0].parameters())
        budget = 4 * depth * block // 2 + 8 * block  # Shards, gradients and Adam's, and no more.
        options = {"reshard_after_forward": True, "memory_budget": budget}
        step = stepper("parallelize", model, models.mean_square, batch, mesh, **options)
        return (parallel_mesh.hardware.peak_bytes(lambda: step(batch)) - depth * block / 2) / block

    assert beyond_shards(6) < 8 and beyond_shards(24) < 8
