"""Follows torch's generators through a trace, in which no operator really draws."""

import torch

from shardweave import _torch
from shardweave.devices import Device
from shardweave.errors import CaptureError

_SEED = 0x5EED_0F_7ACE  # One that no user would set.


class Draws:
    """Numbers the random operators of one trace, and notices if the step moves a generator.

    It reseeds torch's generators, so the caller must save and restore their states.
    """

    def __init__(self, hardware: Device) -> None:
        self._generators = hardware.generators
        for generator in self._generators:
            generator.manual_seed(_SEED)
        self._expected = self._states()

    def _states(self) -> list[bytes]:
        with _torch.without_dispatch_modes():
            return [generator.get_state().numpy().tobytes() for generator in self._generators]

    def next_number(self) -> int:
        """A number that identifies the next random operator.

        It is drawn from the CPU's generator. Activation checkpointing rewinds that generator, so
        a recomputed operator gets the number that it had the first time.
        """
        with _torch.without_dispatch_modes():
            number = int(torch.randint(2**62, (), device="cpu"))
        self._expected = self._states()
        return number

    def refuse_if_moved(self) -> None:
        if self._states() != self._expected:
            raise CaptureError("it seeds or rewinds torch's random number generator")
