"""Settles how tensor ranks share out the parameters, and warns if that gains them little."""

import warnings
from collections.abc import Mapping, Sequence

from shardweave.errors import ShardweaveWarning
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.plan.plan import Plan
from shardweave.runtime.graphs import Call
from shardweave.state.cuts import Along, Cut

_OCCASION = "splitting the parameters"


def agreed(mesh: ParallelMesh, own: Mapping[str, Along]) -> dict[str, Along]:
    """Data ranks may take different paths through the model. Where they choose apart, one wins."""
    told = {name: [dim, list(map(list, cut.runs))] for name, (dim, cut) in own.items()}
    merged = mesh.control.fold(_OCCASION, told, lambda ours, theirs: theirs | ours)
    return {
        name: Along(dim, Cut.of(runs, mesh.layout.tensor))
        for name, (dim, runs) in sorted(merged.items())
    }


def warn_if_little_is_split(mesh: ParallelMesh, calls: Sequence[Call], plan: Plan) -> None:
    ranks = mesh.layout.tensor
    if ranks == 1:
        return
    share = mesh.control.fold(_OCCASION, max(call.prepared.graph.own_share for call in calls), max)
    if share > (1 + 1 / ranks) / 2:  # More than half runs whole.
        reasons = plan.summary().get("runs whole")
        warnings.warn(
            f"With tensor={ranks}, each rank still does {share:.0%} of the matrix arithmetic. "
            + (f"These run whole: {reasons}. " if reasons else "")
            + "The ranks would do more good along `shard`.",
            ShardweaveWarning,
            stacklevel=4,
        )
