"""A run's metrics over its steps, as one HTML page that needs no script."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardweave.report.pages import render

_MOST_POINTS = 600
_TICKS = 5
_MOST_LINEAR_RATIO = 30  # Values that spread further get a logarithmic axis.

Points = Sequence[tuple[float, float]]  # Of a step and a value.


class Chart(NamedTuple):
    title: str
    curves: Mapping[str, Points]


class _Axis(NamedTuple):
    ticks: Sequence[float]  # The first and the last are its ends.
    is_logarithmic: bool = False

    def share(self, value: float) -> float:
        """How far along the axis the value lies, from 0 to 1."""
        scale = math.log if self.is_logarithmic else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        return (scale(value) - low) / (high - low)


def _linear_axis(low: float, high: float, least_spacing: float = 0) -> _Axis:
    wanted = max((high - low) / _TICKS, least_spacing) or abs(high) / _TICKS or 1
    power = 10 ** math.floor(math.log10(wanted))
    spacing = next(each * power for each in (1, 2, 5, 10) if each * power >= wanted)
    first = math.floor(low / spacing)
    last = max(math.ceil(high / spacing), first + 1)
    return _Axis([index * spacing for index in range(first, last + 1)])


def _value_axis(low: float, high: float) -> _Axis:
    if low <= 0 or high < _MOST_LINEAR_RATIO * low:
        return _linear_axis(low, high)
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    stride = math.ceil((last - first) / _TICKS)
    return _Axis([10.0**power for power in range(first, last + stride, stride)], True)


def _thinned(points: Points) -> Points:
    """The means of neighbouring points, if there are more than a chart can show."""
    size = math.ceil(len(points) / _MOST_POINTS)
    groups = (zip(*points[start : start + size]) for start in range(0, len(points), size))
    return [(statistics.fmean(steps), statistics.fmean(values)) for steps, values in groups]


def page(title: str, facts: Mapping[str, str], charts: Sequence[Chart], steps: int) -> str:
    drawn = []
    for chart in charts:
        curves = {name: _thinned(points) for name, points in chart.curves.items() if points}
        if values := [value for points in curves.values() for _, value in points]:
            drawn.append((chart.title, curves, _value_axis(min(values), max(values))))
    across = _linear_axis(0, steps, least_spacing=1)
    return render("curves.html", title=title, facts=facts, charts=drawn, across=across)
