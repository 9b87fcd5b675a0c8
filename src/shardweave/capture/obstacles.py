"""What can end a trace and yet be overcome, and what has been decided in order to overcome it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shardweave.errors import CaptureError
from shardweave.ir import GraphInput
from shardweave.state.sharding import Buffer
from shardweave.wrap import names

_INSIDE = "a module around it has been tried"

Site = Hashable  # One place in the user's code, and the calls that led there within its module.
Variable = GraphInput | Buffer  # A tensor that can be read before a step, and may differ each time.


class ReadsActivation(NamedTuple):
    """Python wants values that exist only once the step runs."""

    module: str | None
    site: Site | None  # If it wants one truth value, which may be an assertion's.
    is_chance: bool  # Whether they stem from random numbers, and from no parameter.


class FixesSize(NamedTuple):
    """The graph would hold for only one value of a size that keeps changing."""

    module: str | None


class ReadsChangingState(NamedTuple):
    """Values were computed ahead from tensors that the step itself updates."""

    variables: frozenset[Variable]


class CannotRunAlone(NamedTuple):
    """A module that was to run eagerly shares more with the step than arguments and results."""

    module: str
    reason: str


Obstacle = ReadsActivation | FixesSize | ReadsChangingState | CannotRunAlone


class Obstructed(CaptureError):
    """Another trace, with more `Findings`, may get further."""

    obstacle: Obstacle

    @classmethod
    def by(cls, obstacle: Obstacle, text: str) -> "Obstructed":
        error = cls(text)
        error.obstacle = obstacle
        return error


class Assertion(NamedTuple):
    """A site at which one of the two answers only leads to an exception."""

    passes_on: bool
    kind: type[Exception]
    message: str


@dataclass(frozen=True)
class Findings:
    """How a trace treats the places at which earlier traces of the same step have stopped."""

    assertions: Mapping[Site, Assertion] = field(default_factory=dict)
    eager: Mapping[str, str] = field(default_factory=dict)  # Why, by the module's name.
    unfit: Mapping[str, str] = field(default_factory=dict)  # Why a module cannot run eagerly alone.
    stateful: frozenset[str] = frozenset()  # Eager modules that may set their own attributes.
    changing: frozenset[Variable] = frozenset()  # They count as activations.

    def with_eager(self, reasons: Mapping[str, str]) -> "Findings":
        """Those inside another are never tried again, so a search for regions ends."""
        eager = {name: why for name, why in reasons.items() if name not in self.unfit}
        eager |= self.eager
        inner = [name for name in eager if not eager.keys().isdisjoint(names.ancestors(name)[1:])]
        return replace(self, eager=eager).without_eager(dict.fromkeys(inner, _INSIDE))

    def with_stateful(self, reasons: Mapping[str, str]) -> "Findings":
        return replace(self.with_eager(reasons), stateful=self.stateful.union(reasons))

    def without_eager(self, reasons: Mapping[str, str]) -> "Findings":
        eager = {name: why for name, why in self.eager.items() if name not in reasons}
        return replace(self, eager=eager, unfit={**reasons, **self.unfit})
