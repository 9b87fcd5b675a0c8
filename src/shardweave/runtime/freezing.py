"""Carries a change of `requires_grad` to the other stages of a pipeline."""

from collections.abc import Iterable, Mapping

from shardweave.state.sharding import Sharding


class TrainedFlags:
    """Which parameters all stages know to be trained.

    Freezing a module reaches only the parameters that a rank's own stages hold, but every rank
    captures the whole model.
    """

    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding
        self._known = {parameter.name: parameter.is_trained for parameter in sharding.parameters}

    def toggled(self) -> dict[str, bool]:
        """What this rank has to tell."""
        own = filter(self._sharding.holds, self._sharding.parameters)
        return {p.name: p.is_trained for p in own if p.is_trained != self._known[p.name]}

    def follow(self, toggled_by_rank: Iterable[Mapping[str, bool]]) -> None:
        for toggled in toggled_by_rank:
            self._known.update(toggled)
        for parameter in self._sharding.parameters:
            parameter.tensor.requires_grad_(self._known[parameter.name])
