"""The training step that `parallelize` returns."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardweave.cache import digest
from shardweave.capture import batches
from shardweave.capture.batches import Microbatch
from shardweave.capture.failures import Fatal, Stale
from shardweave.capture.graph_cache import RESTLESS, Call, CapturedGraph, GraphCache
from shardweave.capture.tracing import CaptureTarget
from shardweave.comm.endpoint import Matching
from shardweave.comm.watchdog import watchdog
from shardweave.eager import modules, randomness
from shardweave.errors import CaptureError, RankError, UsageError, listing
from shardweave.plan.plan import Plan
from shardweave.plan.program import COMPUTE, Op
from shardweave.plan.simulator import Span
from shardweave.plan.workload import Structure
from shardweave.runtime import agreement, planning, uncaptured
from shardweave.runtime.executable import Executable
from shardweave.runtime.fallback import Fallback, Refusal
from shardweave.runtime.interpreter import Interpreter, Loaded
from shardweave.runtime.kernels import Kernels
from shardweave.runtime.options import Options
from shardweave.runtime.totals import Totals

_NO_BATCH: Any = object()


class Step:
    """Call it on every rank to run forward and backward. It adds to `.grad`, and returns the loss."""

    def __init__(
        self, subject: CaptureTarget, options: Options, example: Sequence[Microbatch]
    ) -> None:
        self._options, self._sharding = options, subject.sharding
        self._mesh = subject.sharding.mesh
        self._kernels = Kernels(options.compiling)
        self._start_over(subject)
        self._latest: Plan | None = None
        self._steps = 0
        self._trained = {p.name: p.is_trained for p in subject.sharding.parameters}
        loaded, calls, _ = self._meet(example, training=True)
        if loaded:
            self._planner.first = self._latest = loaded.plan
            for parameters, owners in zip(loaded.gathered, loaded.plan.program.owners):
                for parameter in parameters:
                    parameter.owners = owners
            self._still_hold(calls, loaded)

    def _start_over(self, subject: CaptureTarget) -> None:
        self._subject, self._variants = subject, GraphCache(subject)
        self._generation = self._sharding.generation
        self._planner = planning.Planner(self._sharding, self._options, self._kernels)
        self._fallback = Fallback(self._sharding, self._options)
        self._loaded: dict[tuple[int, frozenset[str], bool], Loaded] = {}

    def _follow_the_model(self) -> None:
        """Capture and plan anew if it has other parameters or modules than it had."""
        sharding, subject = self._sharding, self._subject
        modules.refresh(sharding)
        if sharding.generation == self._generation:
            return
        tables = {t for t in subject.tables if t in sharding.places and t.split and not t.split.dim}
        subject = replace(subject, boundaries=self._options.boundaries(sharding), tables=tables)
        if self._mesh.layout.pipeline > 1:  # Its parameters, and so its stages, are the same.
            self._subject, self._variants = subject, GraphCache(subject)
            self._generation = sharding.generation
        else:
            self._options = replace(self._options, saved=None)
            self._start_over(subject)

    @property
    def is_captured(self) -> bool:
        """False if the latest training step fell back to running eagerly."""
        return self._latest is not None

    @property
    def plan(self) -> Plan:
        """The plan of the latest training step."""
        if self._latest is None:
            raise UsageError(
                f"There is no plan, because steps run eagerly. {self._fallback.reason}"
            )
        return self._latest

    def __call__(
        self, batch: Any = _NO_BATCH, *, microbatches: Sequence[Any] | None = None
    ) -> Tensor:
        return self._run(batch, microbatches, training=True)

    def evaluate(
        self, batch: Any = _NO_BATCH, *, microbatches: Sequence[Any] | None = None
    ) -> Tensor:
        """The loss without gradients, in whichever of `train()` and `eval()` the model is."""
        return self._run(batch, microbatches, training=False)

    def record(
        self, batch: Any = _NO_BATCH, *, microbatches: Sequence[Any] | None = None
    ) -> Tensor:
        """A training step that is timed, for `plan.to_html` to show beside the prediction."""
        spans: list[Span] = []
        loss = self._run(batch, microbatches, training=True, spans=spans)
        shown = [span for span in spans if span.op.code in COMPUTE or "await" in span.op.code]
        ranks = self._mesh.control.share("recording a step", shown * (not self._mesh.data.index))
        self.plan.measured[:] = [
            [Span(Op(*op), start, end) for op, start, end in rank]
            for rank in ranks[:: self._mesh.data.size]
        ]
        return loss

    def _run(
        self,
        batch: Any,
        listed: Sequence[Any] | None,
        training: bool,
        spans: list[Span] | None = None,
    ) -> Tensor:
        try:
            self._follow_the_model()
            if (batch is _NO_BATCH) == (listed is None):
                raise UsageError("Pass either a batch or microbatches=[...].")
            parts = (
                batches.split(batch, self._options.microbatches)
                if listed is None
                else batches.listed(listed)
            )
        except UsageError as error:
            self._mesh.control.settle(agreement.occasion_of(training), error)
        number = self._steps + 1
        loaded, calls, uneven = self._meet(parts, training, number)
        while loaded and not self._still_hold(calls, loaded):
            calls = self._variants.resolve(parts, training, number)
        self._variants.note_step(calls, number)
        self._steps = number
        if loaded is None:
            return uncaptured.run(self._subject, parts, training, uneven).finish()
        if training:
            self._latest = loaded.plan
        with watchdog.doing("starting a step"):
            try:
                totals = self._interpret(loaded, calls, spans)
            except BaseException as error:
                watchdog.announce(
                    error
                )  # The others are part-way through the plan, and cannot leave it.
                raise
        with self._mesh.matching(Matching.PROVEN):
            return totals.finish()

    def _still_hold(self, calls: Sequence[Call], loaded: Loaded) -> bool:
        """Compile. That may narrow the sizes for which a symbolic graph is valid."""
        for call in calls:
            self._structure(call.variant)
            self._executable(call.variant, loaded)
        return all(call.variant.sizes(call.shapes) for call in calls)

    def _interpret(self, loaded: Loaded, calls: Sequence[Call], spans: list[Span] | None) -> Totals:
        mesh = self._mesh
        work = [(call, self._executable(call.variant, loaded)) for call in calls]
        with contextlib.ExitStack() as stack:
            if len(mesh.control.ranks) > 1 and any(call.variant.derived["draws"] for call in calls):
                stack.enter_context(
                    randomness.own_stream(mesh.hardware, mesh.control.index, always_advance=True)
                )
            # Whatever autocast was to do is in the graph already.
            with (
                torch.no_grad(),
                torch.autocast(mesh.device.type, enabled=False),
                mesh.matching(Matching.PROVEN),
            ):
                # A GPU's allocator gives memory back by itself, and stops the host to do so.
                trim_heap = bool(self._options.budget) and not mesh.hardware.is_asynchronous
                return Interpreter(loaded, work).run(spans, trim_heap)

    def _executable(self, variant: CapturedGraph, loaded: Loaded) -> Executable:
        if loaded not in variant.derived:
            plan = loaded.plan
            self._kernels.compiling &= self._variants.captures < RESTLESS
            with (
                watchdog.doing("compiling regions"),
                torch.autocast(self._mesh.device.type, enabled=False),
            ):
                variant.derived[loaded] = Executable(
                    variant, plan.choices.levels, plan.program, loaded.rank, self._kernels
                )
        executable: Executable = variant.derived[loaded]
        return executable

    def _structure(self, variant: CapturedGraph) -> tuple[Structure, str, str]:
        """A graph's structure, a digest of it without its links, and one of all that matters."""
        if "structure" not in variant.derived:
            structure = planning.structure(variant, self._sharding)
            core = digest(replace(structure, links=()).to_data())
            key = digest([core, structure.links]) if self._mesh.layout.pipeline > 1 else core
            variant.derived["structure"] = structure, core, key
            variant.derived["draws"] = any(
                torch.Tag.nondeterministic_seeded in n.op.tags and n.once
                for n in variant.graph.nodes
            )
        found: tuple[Structure, str, str] = variant.derived["structure"]
        return found

    def _meet(
        self, parts: Sequence[Microbatch], training: bool, step: int = 0
    ) -> tuple[Loaded | None, list[Call], bool]:
        """Find this rank's graphs, and agree with the others on a plan; None means run eagerly.

        Also says whether ranks have different numbers of micro-batches.
        """
        pipelined = self._mesh.layout.pipeline > 1
        calls: list[Call] = []
        toggled = self._toggled() if pipelined and step else {}
        refusal = self._fallback.lasting.get(training)
        failure: Exception | None = None
        try:
            with watchdog.doing("capturing a step"):
                calls = [] if refusal or toggled else self._variants.resolve(parts, training, step)
            for call in calls:
                self._structure(call.variant)
        except Fatal as error:
            failure, calls = error, []
            if isinstance(error, Stale):
                self._fallback.lasting[training] = Refusal("An earlier step ran a stale graph.")
        except CaptureError as error:
            refusal = Refusal.of(error)
        except Exception as error:
            failure, calls = error, []
        cores = sorted({self._structure(call.variant)[1] for call in calls})
        keys = sorted({self._structure(call.variant)[2] for call in calls})
        accumulates = training and step > 0 and self._has_gradients()
        own = agreement.Proposal(refusal, len(parts), cores, keys, accumulates, toggled)
        checksum = self._checksum(parts) if pipelined and not failure else 0
        proposals = agreement.exchange(self._mesh, training, own, checksum, failure)
        if any(proposal.toggled for proposal in proposals):
            self._follow_other_stages([proposal.toggled for proposal in proposals])
            return self._meet(parts, training, step)
        counts = {proposal.microbatches for proposal in proposals}
        uneven = len(counts) > 1
        if refusal := next(filter(None, (proposal.refusal for proposal in proposals)), None):
            self._fall_back(refusal, training)
            return None, [], uneven
        accumulates = any(proposal.accumulates for proposal in proposals)
        key = max(counts), frozenset(key for proposal in proposals for key in proposal.keys)
        if (*key, accumulates) not in self._loaded:
            # Micro-batches that take different paths, but alike on all ranks, can run eagerly.
            if len(cores) > 1 and not pipelined and all(p.cores == cores for p in proposals):
                reason = "The micro-batches of a step take different paths through the model."
                self._fall_back(Refusal(reason, is_lasting=False), training)
                return None, [], uneven
            loaded = self._loaded.get((*key, False))
            if loaded is None or not self._planner.has_room_to_accumulate(loaded.plan):
                with torch.autocast(self._mesh.device.type, enabled=False):
                    plan = self._planner.plan(calls, self._agreed(calls), max(counts), accumulates)
                loaded = Loaded(plan, self._sharding)
            self._loaded[*key, accumulates] = loaded
        return self._loaded[*key, accumulates], calls, uneven

    def _toggled(self) -> dict[str, bool]:
        """Freezing a module reaches only the parameters that this rank's stages hold."""
        own = filter(self._sharding.holds, self._sharding.parameters)
        return {p.name: p.is_trained for p in own if p.is_trained != self._trained[p.name]}

    def _follow_other_stages(self, toggled: Sequence[dict[str, bool]]) -> None:
        for each in toggled:
            self._trained.update(each)
        for parameter in self._sharding.parameters:
            parameter.tensor.requires_grad_(self._trained[parameter.name])

    def _has_gradients(self) -> bool:
        return any(parameter.gradient is not None for parameter in self._sharding.parameters)

    def _agreed(self, calls: Sequence[Call]) -> Structure:
        """One structure for every micro-batch of every rank, with the links of them all."""
        control = self._mesh.control
        own = dict.fromkeys(self._structure(call.variant)[0] for call in calls)
        shared = control.share("planning a step", [structure.to_data() for structure in own])
        found = [
            (rank, Structure.from_data(data))
            for rank, each in zip(control.ranks, shared)
            for data in each
        ]
        first_rank, first = found[0]
        for rank, other in found:
            if replace(other, links=first.links) != first:
                raise RankError(_difference(first_rank, first, rank, other))
        return replace(
            first, links=tuple(sorted({link for _, each in found for link in each.links}))
        )

    def _checksum(self, parts: Sequence[Microbatch]) -> int:
        """Stages that read different data would train on nonsense. A GPU is asked only at first."""
        is_step = self._sharding.stored  # An example batch need only have the right shapes.
        return agreement.batch_checksum(parts, is_step, on_device=is_step and self._steps < 2)

    def _fall_back(self, refusal: Refusal, training: bool) -> None:
        self._fallback.accept(refusal, training)
        if training:
            self._latest = None


def _difference(rank: int, structure: Structure, other_rank: int, other: Structure) -> str:
    def uses(each: Structure) -> set[str]:
        read = {name for pack in each.packs if pack.readers for name in pack.parameters}
        trained = {f"the gradient of {name}" for pack in each.packs for name in pack.trained}
        return {*each.segments, *read, *trained}

    for pack, twin in zip(structure.packs, other.packs):
        if pack.parameters == twin.parameters and pack.stored_bytes != twin.stored_bytes:
            return (
                f"Ranks {rank} and {other_rank} hold {listing(pack.parameters, 3)} in different "
                "dtypes. Cast the model alike on every rank, and a pipelined one before parallelize()."
            )
    if not uses(structure) - uses(other):
        rank, structure, other_rank, other = other_rank, other, rank, structure
    only = sorted(uses(structure) - uses(other), key=lambda name: (len(name), name))
    what = f"uses {listing(only, 3)}, which" if only else "runs its modules in an order that"
    return (
        f"Ranks take different paths through the model: rank {rank} {what} a micro-batch of rank "
        f"{other_rank} does not. Run the same modules on every rank, if need be on an empty input."
    )
