"""One graph's regions and messages, for one rank of one plan."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from shardweave.errors import PlanError
from shardweave.ir import Graph, GraphInput, Returned, StateUpdate
from shardweave.ir.crossings import crossings
from shardweave.ir.regions import Edge, Regions
from shardweave.plan.program import Message, Program
from shardweave.plan.workload import Part
from shardweave.runtime.regions import CompiledRegion
from shardweave.state.sharding import Buffer


class Executable:
    """All that the interpreter needs of a graph. A part with nothing to do has no region here."""

    def __init__(
        self,
        graph: Graph,
        compiled: Mapping[Part, CompiledRegion],
        regions: Regions,
        program: Program,
        rank: int,
    ) -> None:
        """`compiled` has this rank's regions, and `regions` those of all ranks."""
        self.regions = compiled
        makers = {
            o: program.rank_of[p.segment] for p, each in regions.items() for o in each.outputs
        }
        # The user's outputs in their order, each with the pipeline rank that makes it.
        self.returned = {o: makers[o] for o in graph.outputs if isinstance(o, Returned)}
        contents: dict[Message, list[Edge]] = defaultdict(list)
        for edge, crossing in crossings(regions).items() if program.messages else ():
            source = program.rank_of[edge.producer.segment]
            for target in {program.rank_of[segment] for segment in crossing.readers}:
                contents[Message(edge.producer, source, target)].append(edge)
        self.messages = {message: contents[message] for message in program.messages}
        # How many regions and sends on this rank read each edge. The last one frees it.
        self.readers = Counter(edge for each in compiled.values() for edge in each.region.edges)
        for message, edges in self.messages.items():
            if message.source == rank:
                self.readers.update(edges)


def buffer_writers(regions: Regions, program: Program) -> dict[str, int]:
    """The rank that updates each buffer, by its name.

    A pipeline interleaves micro-batches, so whatever a step updates must be read in the same turn.
    """
    writers = {
        output.target.source: part
        for part, region in regions.items()
        for output in region.outputs
        if isinstance(output, StateUpdate) and isinstance(output.target.source, Buffer | GraphInput)
    }

    def are_in_one_turn(first: Part, second: Part) -> bool:
        if len(program.ranks) == 1 or program.microbatches == 1:
            return program.rank_of[first.segment] == program.rank_of[second.segment]
        is_one_stage = program.stage_of[first.segment] == program.stage_of[second.segment]
        return is_one_stage and first.kind == second.kind

    for part, region in regions.items():
        for source in (value.source for value in region.inputs):
            if not isinstance(source, Buffer | GraphInput) or source not in writers:
                continue
            if not are_in_one_turn(writers[source], part):
                name = f"The buffer {source.name}" if isinstance(source, Buffer) else "A tensor"
                raise PlanError(
                    f"{name} is updated in one stage or pass of the pipeline and read in another, "
                    "so micro-batches would miss each other's updates. Give each use a buffer of "
                    "its own, or choose split_points that keep them together."
                )
    return {
        target.name: program.rank_of[part.segment]
        for target, part in writers.items()
        if isinstance(target, Buffer)
    }
