"""Times each distinct region, and notes the most memory it takes."""

import statistics
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from shardweave import cache, ir
from shardweave.capture.graph_cache import Call
from shardweave.devices import Device, Event
from shardweave.mesh.calibration import identity
from shardweave.runtime.executable import CompiledRegion
from shardweave.runtime.rehearsal import Rehearsal

# A region is run until either is reached.
_ENOUGH_SECONDS = 0.3
_ENOUGH_RUNS = 12


class _Trials:
    def __init__(self, call: Call, hardware: Device) -> None:
        self._sizes, self._hardware = call.sizes, hardware
        self._rehearsal = Rehearsal(call, hardware)

    def runner(self, routine: CompiledRegion) -> Callable[[], object]:
        """A call that runs the routine. It holds the inputs, and after one run the gradients."""
        inputs = {value: self._rehearsal.tensor(value) for value in routine.region.inputs}
        totals: dict[int, Tensor] = {}

        def run() -> object:
            results, operands = routine.run(inputs.__getitem__, self._sizes)
            remaining = iter(operands)
            for index, sink in enumerate(routine.region.sinks):
                tensors = [next(remaining) for _ in sink.operands]
                if sink.kind == ir.PRODUCT:
                    totals[index] = self._hardware.add_product(
                        totals.get(index), tensors[0], tensors[1], sink.target.reduce_dtype
                    )
            return results

        return run

    def between_events(self, run: Callable[[], object]) -> tuple[Event, Event]:
        """Nothing waits here, so a GPU stays as busy, and as warm, as in a step."""
        start = self._hardware.record_event(timed=True)
        run()
        return start, self._hardware.record_event(timed=True)

    def first_look(self, routine: CompiledRegion) -> tuple[float, int] | None:
        """Rough seconds and peak bytes, or None if the routine cannot be rehearsed."""
        if not self._rehearsal.can_run(routine.region):
            return None
        try:
            run = self.runner(routine)
            spans = [self.between_events(run)]
            peak = self._hardware.peak_bytes(lambda: spans.append(self.between_events(run)))
        except torch.OutOfMemoryError:  # Its estimate stands, and the budget's refusal says why.
            return None
        return None if peak is None else (min(map(_seconds, spans)), peak)


def _seconds(span: tuple[Event, Event]) -> float:
    start, end = span
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def measure(
    routines: Mapping[str, CompiledRegion], call: Call, compiled: bool, hardware: Device
) -> dict[str, list[float]]:
    """Seconds and peak bytes of those prepared routines that can be measured, by signature."""
    keys = {name: ["region", identity(hardware), compiled, name] for name in routines}
    known = {name: figures for name, key in keys.items() if (figures := cache.read(key))}
    if len(known) == len(routines):
        return known
    trials = _Trials(call, hardware)
    with torch.no_grad(), hardware.keeping_random_state():
        rough = {
            name: figures
            for name, routine in routines.items()
            if name not in known and (figures := trials.first_look(routine))
        }
        spans: dict[str, list[tuple[Event, Event]]] = {name: [] for name in rough}
        # In turns, so that a passing slowdown falls on all regions alike and their ratios hold.
        for runs in range(1, _ENOUGH_RUNS + 1):
            for name, (seconds, _) in rough.items():
                if runs * seconds < _ENOUGH_SECONDS:
                    spans[name].append(trials.between_events(trials.runner(routines[name])))
    for name, (seconds, peak) in rough.items():
        known[name] = [statistics.median(list(map(_seconds, spans[name])) or [seconds]), peak]
        cache.write(keys[name], known[name])
    return known
