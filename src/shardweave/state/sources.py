"""How one tensor of a model is read from weight files, whole or in part."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardweave.errors import UsageError
from shardweave.state.conversions import Conversion
from shardweave.state.pieces import Piece, PieceTracer
from shardweave.state.placement import Placement
from shardweave.state.weight_files import WeightFiles


@dataclass(frozen=True, eq=False)
class Source:
    """A tensor that the files give, as it is stored or through a conversion.

    With `pieces`, any box of it is read directly. Without, `compute` builds all of it first.
    """

    files: WeightFiles
    keys: tuple[str, ...]  # The stored tensors that it is made from.
    like: Tensor  # On the meta device.
    pieces: Sequence[Piece] | None
    compute: Callable[[], Tensor]

    @classmethod
    def stored(cls, files: WeightFiles, key: str) -> "Source":
        like = files.on_meta(key)
        return cls(files, (key,), like, [Piece.of(key, like)], lambda: files.mapped(key))

    def read(
        self,
        placement: Placement,
        coordinate: Mapping[str, int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> Tensor:
        """The part that the rank at `coordinate` stores."""
        part = torch.empty(placement.local_shape(coordinate), dtype=dtype, device=device)
        if not part.numel():
            return part
        if self.pieces is None:
            return part.copy_(placement.part(self.compute(), coordinate))
        for box in placement.boxes(coordinate):
            for piece in self.pieces:
                piece.copy_overlap(self.files.mapped, box.within(part), box.offsets)
        return part


def converted(files: WeightFiles, prefix: str, conversion: Conversion) -> dict[str, Source]:
    """The results of a conversion by name. In the files, its inputs' keys follow `prefix`."""
    keys = tuple(prefix + key for key in conversion.sources)
    if conversion.converter is None:
        return {conversion.name: Source.stored(files, keys[0])}

    def convert() -> dict[str, Tensor]:
        return conversion.apply(lambda key: files.mapped(prefix + key))

    def source(name: str, like: Tensor, pieces: Sequence[Piece] | None) -> Source:
        return Source(files, keys, like, pieces, lambda: convert()[name])

    stored = {key: files.on_meta(key) for key in keys}
    try:
        with PieceTracer(stored) as tracer:
            results = conversion.apply(lambda key: stored[prefix + key])
    except UsageError:  # It needs real values, or else it fails on those too.
        return {name: source(name, each.to("meta"), None) for name, each in convert().items()}
    return {name: source(name, like, tracer.pieces(like)) for name, like in results.items()}
