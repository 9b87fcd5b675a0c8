"""A step's captured graphs, and all that the runtime derives from each."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from shardweave import passes
from shardweave.cache import digest
from shardweave.capture.batches import Microbatch
from shardweave.capture.captured import CapturedGraph, GraphCall, Sizes
from shardweave.capture.graph_cache import GraphCache
from shardweave.capture.tracing import CaptureTarget
from shardweave.ir.regions import Region, Regions, cut
from shardweave.passes.context import Context
from shardweave.plan.machine import Device
from shardweave.plan.workload import Costs
from shardweave.runtime import roofline
from shardweave.runtime.executable import Executable
from shardweave.runtime.kernels import Kernels
from shardweave.runtime.loaded import LoadedPlan
from shardweave.runtime.regions import CompiledRegion
from shardweave.runtime.structure import structure_of
from shardweave.state.sharding import Sharding


class PreparedGraph:
    """A graph after its passes. It owns the regions and executables made of it, each made once."""

    def __init__(self, captured: CapturedGraph, sharding: Sharding) -> None:
        self.graph, self._symbols = captured.graph, list(captured.symbols.values())
        self._regions: dict[tuple[str, ...], Regions] = {}
        self._compiled: dict[Region, CompiledRegion] = {}
        self._executables: dict[LoadedPlan, Executable] = {}
        self.structure = structure_of(self.graph, self.regions_at("none"), sharding)
        # Graphs with equal paths use the same parameters in the same parts, and can share a plan.
        self.path = digest(replace(self.structure, dependencies=()).to_data())
        # Only a pipeline's program depends on what passes between parts.
        is_pipeline = sharding.mesh.layout.pipeline > 1
        dependencies = self.structure.dependencies if is_pipeline else ()
        self.key = digest([self.path, dependencies, self.graph.tallied()])
        self.draws_random_numbers = any(
            node.once and node.has_tag(torch.Tag.nondeterministic_seeded)
            for node in self.graph.nodes
        )

    def regions(self, levels: Sequence[str]) -> Regions:
        """With segment i recomputed at `levels[i]`."""
        key = tuple(levels)
        if key not in self._regions:
            self._regions[key] = cut(self.graph, levels)
        return self._regions[key]

    def regions_at(self, level: str) -> Regions:
        return self.regions([level] * len(self.graph.segments))

    def estimates(self, levels: Sequence[str], device: Device, fused: bool) -> Costs:
        return {
            level: {
                part: roofline.estimate(region, device, fused)
                for part, region in self.regions_at(level).items()
            }
            for level in dict.fromkeys(levels)
        }

    def compiled(self, region: Region) -> CompiledRegion:
        if region not in self._compiled:
            self._compiled[region] = CompiledRegion(region, self._symbols, self.graph.mode)
        return self._compiled[region]

    def has_executable(self, loaded: LoadedPlan) -> bool:
        return loaded in self._executables

    def executable(self, loaded: LoadedPlan, kernels: Kernels) -> Executable:
        if loaded not in self._executables:
            program, regions = loaded.plan.program, self.regions(loaded.plan.choices.levels)
            own = {
                part: self.compiled(region).compile(kernels)
                for part, region in regions.items()
                if program.rank_of[part.segment] == loaded.rank and not region.is_empty
            }
            self._executables[loaded] = Executable(self.graph, own, regions, program, loaded.rank)
        return self._executables[loaded]


class Call(NamedTuple):
    """A micro-batch, ready to be planned for and run."""

    graph_call: GraphCall
    prepared: PreparedGraph

    @property
    def sizes(self) -> Sizes:
        return self.graph_call.sizes

    @property
    def inputs(self) -> list[Tensor]:
        return self.graph_call.inputs


class Graphs:
    """Captures a step, runs the passes and prepares the result, as often as the guards ask."""

    def __init__(self, sharding: Sharding, context: Context, is_imagined: bool = False) -> None:
        self._sharding = sharding
        self.cache = GraphCache(functools.partial(passes.run, context=context), is_imagined)
        # What the cache drops is dropped here too.
        self._prepared = weakref.WeakKeyDictionary[CapturedGraph, PreparedGraph]()

    def resolve(
        self,
        target: CaptureTarget,
        microbatches: Sequence[Microbatch],
        training: bool,
        step: int = 0,
    ) -> list[Call]:
        calls = self.cache.resolve(target, microbatches, training, step)
        return [Call(call, self.prepared(call.captured)) for call in calls]

    def prepared(self, captured: CapturedGraph) -> PreparedGraph:
        if captured not in self._prepared:
            self._prepared[captured] = PreparedGraph(captured, self._sharding)
        return self._prepared[captured]
