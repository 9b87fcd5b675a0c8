"""Times each distinct region, and notes the most memory it takes."""

import statistics
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from shardweave import cache
from shardweave.devices import Device, Event
from shardweave.ir import GradientTerm
from shardweave.mesh.calibration import identity
from shardweave.runtime.graphs import Call
from shardweave.runtime.regions import CompiledRegion
from shardweave.runtime.trial_inputs import TrialInputs

# A region is run until either is reached.
_ENOUGH_SECONDS = 0.3
_ENOUGH_RUNS = 12


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int


class _Interval(NamedTuple):
    start: Event
    end: Event

    def seconds(self) -> float:
        self.end.synchronize()
        return self.start.elapsed_time(self.end) / 1e3


class _Trials:
    """Runs regions on made-up inputs. Nothing that they compute is kept."""

    def __init__(self, call: Call, hardware: Device) -> None:
        self._sizes, self._hardware = call.sizes, hardware
        self._inputs = TrialInputs(call, hardware)

    def runner(self, compiled: CompiledRegion) -> Callable[[], object]:
        """A call that runs the region. It holds the inputs, and after one run the gradients."""
        inputs = {value: self._inputs.tensor(value) for value in compiled.region.inputs}
        # Only terms that multiply are timed. The others would mostly time the making of their sum.
        terms = [
            (output, span)
            for output, span in compiled.outputs
            if isinstance(output, GradientTerm) and (work := output.work()) and work.flops
        ]
        totals: dict[GradientTerm, Tensor] = {}

        def run() -> object:
            values, operands = compiled.run(inputs.__getitem__, self._sizes)
            for term, span in terms:
                total = totals.get(term)
                totals[term] = term.add_to(total, operands[span], self._hardware, may_keep=False)
            return values

        return run

    def timed(self, run: Callable[[], object]) -> _Interval:
        """Nothing waits here, so a GPU stays as busy, and as warm, as in a step."""
        start = self._hardware.record_event(timed=True)
        run()
        return _Interval(start, self._hardware.record_event(timed=True))

    def first_look(self, compiled: CompiledRegion) -> Measurement | None:
        """With a rough time. None if the region cannot run on made-up inputs."""
        if not self._inputs.can_run(compiled.region):
            return None
        try:
            run = self.runner(compiled)
            intervals = [self.timed(run)]
            peak = self._hardware.peak_bytes(lambda: intervals.append(self.timed(run)))
        except torch.OutOfMemoryError:  # Its estimate stands, and the budget's refusal says why.
            return None
        return None if peak is None else Measurement(min(i.seconds() for i in intervals), peak)


def measure(
    regions: Mapping[str, CompiledRegion], call: Call, is_fused: bool, hardware: Device
) -> dict[str, Measurement]:
    """Of those regions that can be measured. Both are by signature, as the cache on disk is."""
    keys = {name: ["region", identity(hardware), is_fused, name] for name in regions}
    known = {name: Measurement(*found) for name, key in keys.items() if (found := cache.read(key))}
    if len(known) == len(regions):
        return known
    trials = _Trials(call, hardware)
    with torch.no_grad(), hardware.keeping_random_state():
        rough = {
            name: found
            for name, compiled in regions.items()
            if name not in known and (found := trials.first_look(compiled))
        }
        intervals: dict[str, list[_Interval]] = {name: [] for name in rough}
        # In turns, so that a passing slowdown falls on all regions alike and their ratios hold.
        for runs in range(1, _ENOUGH_RUNS + 1):
            for name, found in rough.items():
                if runs * found.seconds < _ENOUGH_SECONDS:
                    intervals[name].append(trials.timed(trials.runner(regions[name])))
    for name, found in rough.items():
        times = [interval.seconds() for interval in intervals[name]] or [found.seconds]
        known[name] = found._replace(seconds=statistics.median(times))
        cache.write(keys[name], known[name])
    return known
