"""The DTensor placement of a tensor that is cut along the tensor axis.

`Shard` gives each rank one stretch, as `torch.chunk` would. Torch would take it at its word, and
join a fused or uneven weight in the wrong order. Of a placement that it does not know, it joins nothing.
"""

from torch.distributed.tensor import DTensor, Placement

from shardweave.state.cuts import Along


class Dealt(Placement):
    """Each rank has its part of a cut. A `Shard` beside it splits that part, and not the whole."""

    def __init__(self, along: Along) -> None:
        super().__init__()
        self.along = along

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dealt) and self.along == other.along

    def __hash__(self) -> int:
        return hash(self.along)

    def __reduce__(self) -> tuple[type["Dealt"], tuple[Along]]:
        return Dealt, (self.along,)

    def __repr__(self) -> str:
        runs = [tuple(run) for run in self.along.cut.runs]
        return f"Dealt(dim={self.along.dim}, runs={runs})"

    def __str__(self) -> str:
        """Torch quotes this in the errors with which it refuses the placement."""
        return (
            f"{self!r} (a cut along shardweave's tensor axis: read such a parameter with its "
            "full_tensor(), and pass whole tensors to its copy_() or to model.load_state_dict())"
        )


def cut_of(tensor: object) -> Along | None:
    """None for anything that is whole along the tensor axis."""
    if isinstance(tensor, DTensor):
        for placement in tensor.placements:
            if type(placement) is Dealt:
                return placement.along
    return None
