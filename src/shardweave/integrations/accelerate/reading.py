"""Follows a user's loop, to know the rounds of the batches that a backward pass is for.

Nothing ties a loss to its batch, so this goes by the order of the calls. Where that leaves the weight
of an uneven round in doubt, it raises.
"""

import warnings
from dataclasses import dataclass

from shardweave.errors import ShardweaveWarning, UsageError
from shardweave.integrations.accelerate.loaders import Pass
from shardweave.integrations.dealing import Deal

_REMEDY = "Pass drop_last=True to the DataLoader"


@dataclass
class _Draw:
    """The latest batch of one pass."""

    deal: Deal
    is_first: bool
    is_ahead: bool  # Whether the one before it has had no backward pass.
    has_ended: bool = False  # Whether the pass has.


class Reading:
    """All ranks make the same calls, and so come to the same verdict."""

    def __init__(self) -> None:
        self._draws: dict[Pass, _Draw] = {}
        self._forwards: set[bool] = set()  # Since those draws: with gradients, and without.
        self._has_run_backward = False
        self._has_gathered_count = False

    def note_batch(self, source: Pass, deal: Deal, is_first: bool) -> None:
        if self._has_run_backward:
            self._draws.clear()
        elif self._draws and self._forwards == {False}:  # The last one was only evaluated.
            self._draws.popitem()
        self._drop_ended()  # Such as one that gathered statistics.
        is_ahead = self._draws.pop(source, None) is not None and not is_first
        self._draws[source] = _Draw(deal, is_first, is_ahead)
        self._forwards.clear()
        self._has_run_backward = self._has_gathered_count = False

    def note_end(self, source: Pass) -> None:
        if self._forwards == {False} and not self._has_run_backward:  # It was an evaluation.
            self._draws.pop(source, None)
        elif source in self._draws:
            self._draws[source].has_ended = True

    def note_forward(self, with_gradients: bool) -> None:
        self._forwards.add(with_gradients)

    def note_gathered_count(self) -> None:
        self._has_gathered_count = True

    def note_optimizer_step(self) -> None:
        if True in self._forwards and not self._has_run_backward and self._uneven():
            raise UsageError(
                "The ranks' last batches differ in size, and only accelerator.backward(loss) weights "
                f"them. {_REMEDY}, or call that in place of loss.backward()."
            )

    def deal_of_backward(self) -> Deal | None:
        """None unless the round is uneven."""
        if False in self._forwards and not self._has_run_backward and len(self._draws) > 1:
            self._drop_ended()  # An evaluation has come between a batch and its backward pass.
        for source, draw in self._draws.items():
            is_late = draw.has_ended and not draw.is_first and not draw.deal.is_even
            if is_late or (
                draw.is_ahead and self._has_run_backward and source.dealer.ends_unevenly
            ):
                raise UsageError(
                    "The loop keeps batches for later, as prefetching and itertools.cycle do, and the "
                    "data does not divide evenly among the ranks, so its last batches cannot be "
                    f"weighted. {_REMEDY}, or train on each batch as it is drawn."
                )
        is_first, self._has_run_backward = not self._has_run_backward, True
        if not (uneven := self._uneven()):
            return None
        if any(draw.deal.fractions != uneven[0].fractions for draw in self._draws.values()):
            raise UsageError(
                "Several data loaders feed this step, and their batches do not divide alike among "
                f"the ranks, so no one weight is right for the loss. {_REMEDY}s."
            )
        if self._has_gathered_count and is_first:
            warnings.warn(
                "The ranks' last batches differ in size, so each rank's loss is taken for a mean and "
                "weighted by its rows. That is wrong if the count that the loop has just gathered "
                f"divides the loss. {_REMEDY} then.",
                ShardweaveWarning,
                stacklevel=3,
            )
        return uneven[0]

    def _drop_ended(self) -> None:
        self._draws = {source: draw for source, draw in self._draws.items() if not draw.has_ended}

    def _uneven(self) -> list[Deal]:
        return [draw.deal for draw in self._draws.values() if not draw.deal.is_even]
