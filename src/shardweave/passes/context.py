"""What a pass may know besides its graph."""

from dataclasses import dataclass

from shardweave.mesh.parallel_mesh import ParallelMesh


@dataclass(frozen=True)
class Context:
    """It is the same for every graph of a step, and its sizes are the same on every rank.

    A pass must decide on collectives from this and from parameters alone. The shapes of
    activations differ between ranks, which would then disagree.
    """

    mesh: ParallelMesh
    tokens: int  # The size of the largest integer tensor in any rank's example batch.
    budget: int | None = None  # The memory of one rank, if the user has set it.
