"""The two operators that a bucket becomes. They run on shardweave's own communicators.

`start` begins a bucket's collective and returns a ticket, a number by which `finish` waits for it.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from shardweave import _torch, devices
from shardweave.comm import collectives
from shardweave.comm.communicator import Communicator
from shardweave.comm.control import Control
from shardweave.comm.endpoint import Matching, Pending, matching
from shardweave.comm.packing import Split

GATHER, SCATTER, SUM = "all_gather", "reduce_scatter", "all_reduce"

_library = torch.library.Library("shardweave", "FRAGMENT")
# `after` is the latest ticket, so that no compiler can move an earlier start past this operator.
_library.define(
    "start(Tensor[] inputs, str dtypes, str kind, str group, str label, Tensor? after) -> Tensor"
)
# `finish` takes the inputs again: until it returns they may be on the wire, and must not be reused.
_library.define(
    "finish(Tensor ticket, Tensor[] inputs, str dtypes, str kind, int ranks, "
    "bool average, Tensor? after) -> Tensor[]"
)

_communicators: dict[tuple[tuple[int, ...], devices.Device], Communicator] = {}
_started: dict[int, Pending[list[Tensor]]] = {}
_tickets = itertools.count()


def communicator_of(group: str, device: torch.device) -> Communicator:
    """Ours, with the members of one of torch's process groups. The first call is a collective."""
    ranks, hardware = tuple(_torch.group_ranks(group)), devices.of(device)
    if (ranks, hardware) not in _communicators:
        Control(ranks)  # For its lifeline, by which the watchdog tells that a member has died.
        _communicators[ranks, hardware] = Communicator("compiled", ranks, hardware)
    return _communicators[ranks, hardware]


def spell(dtypes: Sequence[torch.dtype]) -> str:
    """Dtypes as text. Some versions of torch would hand an operator a list of them as numbers."""
    return " ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


def _dtypes(spelled: str) -> list[torch.dtype]:
    return [getattr(torch, name) for name in spelled.split()]


def _result_shape(kind: str, shape: Sequence[int], ranks: int) -> tuple[int, ...]:
    if kind == SUM:
        return tuple(shape)
    return (shape[0] * ranks if kind == GATHER else shape[0] // ranks, *shape[1:])


def _start(
    inputs: list[Tensor], spelled: str, kind: str, group: str, label: str, _: object
) -> Tensor:
    communicator, dtypes = communicator_of(group, inputs[0].device), _dtypes(spelled)
    shapes = [tuple(tensor.shape) for tensor in inputs]
    with matching([communicator], Matching.LATER):
        if kind == GATHER:
            splits = [
                Split(_result_shape(kind, shape, communicator.size), 0, communicator.size)
                for shape in shapes
            ]
            started = collectives.gather(communicator, inputs, splits, dtypes, label)
        elif kind == SCATTER:
            splits = [Split(shape, 0, communicator.size) for shape in shapes]
            pieces, bucket = collectives.reduce_scatter(
                communicator, inputs, splits, dtypes[0], label
            )
            started = pieces.then(bucket.parts)
        else:
            started = collectives.all_reduce(communicator, inputs, shapes, dtypes[0], label)
    ticket = next(_tickets)
    _started[ticket] = started
    return torch.tensor(ticket, device="cpu")


def _finish(
    ticket: Tensor,
    inputs: list[Tensor],
    dtypes: object,
    kind: str,
    ranks: int,
    average: bool,
    after: object,
) -> list[Tensor]:
    results = _started.pop(int(ticket)).wait()
    if not _started:  # Nothing is in flight, which happens at the latest when the graph ends.
        for communicator in _communicators.values():
            communicator.match()
    if average:
        _torch.scale_each(results, 1 / ranks)
    return results


def _fake_finish(
    _: Tensor,
    inputs: list[Tensor],
    spelled: str,
    kind: str,
    ranks: int,
    average: bool,
    after: object,
) -> list[Tensor]:
    return [
        t.new_empty(_result_shape(kind, t.shape, ranks), dtype=dtype)
        for t, dtype in zip(inputs, _dtypes(spelled))
    ]


_library.impl("start", _start, "CompositeExplicitAutograd")
_library.impl("finish", _finish, "CompositeExplicitAutograd")
torch.library.register_fake(
    "shardweave::start", lambda *_: torch.empty((), dtype=torch.long, device="cpu"), lib=_library
)
torch.library.register_fake("shardweave::finish", _fake_finish, lib=_library)

start, finish = torch.ops.shardweave.start.default, torch.ops.shardweave.finish.default
