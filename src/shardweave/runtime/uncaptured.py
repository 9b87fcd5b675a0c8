"""A step run eagerly through the drop-in, for models that no graph can stand for."""

import contextlib
from collections.abc import Sequence

import torch

from shardweave.graph import batches
from shardweave.graph.batches import Microbatch
from shardweave.graph.capture import Subject, refuse_constant, tally, total_and_weight
from shardweave.runtime.totals import Totals
from shardweave.sharding import dropin
from shardweave.sharding.eager import Engine
from shardweave.sharding.state import BINDING


def run(
    subject: Subject, microbatches: Sequence[Microbatch], training: bool, uneven: bool
) -> Totals:
    """With `uneven` counts, ranks can share only one gather and one reduction of each unit."""
    model, hardware = subject.sharding.model, subject.sharding.fabric.hardware
    engine: Engine = getattr(model, BINDING).engine
    totals = Totals(subject.sharding.fabric)
    reduce_once = uneven or all(unit.reshard is False for unit in subject.sharding.units)
    with dropin.unsharded(model) if uneven else contextlib.nullcontext():
        for number, (data, share) in enumerate(microbatches, start=1):
            engine.collected = []
            engine.synchronize = not reduce_once or number == len(microbatches)
            try:
                with torch.set_grad_enabled(training):
                    result = subject.loss_fn(model, batches.map_tensors(hardware.upload, data))
                    total, weight = total_and_weight(
                        result, torch.full((), share, device=hardware.place)
                    )
                totals.losses.append(tally(total, weight))
                if training:
                    refuse_constant(total)
                    total.backward()
                for reduction in engine.collected:
                    totals.add(reduction)
            finally:
                engine.collected, engine.synchronize = None, True
    return totals
