"""Runs one rank's program for one step."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from shardweave import ir
from shardweave.capture.graph_cache import Call
from shardweave.comm.communicator import Communicator
from shardweave.comm.watchdog import watchdog
from shardweave.devices import allocator
from shardweave.ir import GraphInput, Sink, Value
from shardweave.passes.regions import Edge
from shardweave.plan import program as codes
from shardweave.plan.plan import Plan
from shardweave.plan.program import Op
from shardweave.plan.simulator import Span
from shardweave.plan.workload import Task
from shardweave.runtime import lookups, messages
from shardweave.runtime.executable import Executable
from shardweave.runtime.totals import Totals
from shardweave.state import transfer
from shardweave.state.parameter import Parameter
from shardweave.state.sharding import Buffer, Sharding


class Loaded:
    """A plan tied to this rank's parameters and communicators. All ranks must load it together."""

    def __init__(self, plan: Plan, sharding: Sharding) -> None:
        self.plan, self.mesh = plan, sharding.mesh
        self.rank = self.mesh.pipeline_rank
        structure, program = plan.workload.structure, plan.program
        named = {parameter.name: parameter for parameter in sharding.parameters}
        self.gathered = [[named[name] for name in pack.parameters] for pack in structure.packs]
        self.trained = [[named[name] for name in pack.trained] for pack in structure.packs]
        self.tables = {task: named[name] for task, name in structure.lookups}
        self.ops = [(op, plan.describe(op)) for op in program.ranks[self.rank]]
        if self.tables:
            lookups.communicator_for(self.mesh)
        # One communicator for each direction, opened in an order that all ranks share.
        self.hops: dict[tuple[int, ...], Communicator] = {
            ends: self.mesh.between(ends, "hop")
            for ends in sorted({message[1:] for message in program.messages})
            if self.rank in ends
        }
        self.ties = {
            owners: self.mesh.between(owners)
            for owners in sorted(set(program.owners))
            if self.rank in owners
        }


class _Frame:
    """The live tensors of one micro-batch."""

    def __init__(self, call: Call, executable: Executable) -> None:
        self.call, self.executable = call, executable
        self.tensors: dict[Edge, Tensor] = {}
        self._readers = dict(executable.readers)

    def release(self, edges: Sequence[Edge]) -> None:
        for edge in edges:
            self._readers[edge] -= 1
            if not self._readers[edge]:
                del self.tensors[edge]


class Interpreter:
    """A rank with fewer micro-batches than the plan skips their compute, but no collective."""

    def __init__(self, loaded: Loaded, work: Sequence[tuple[Call, Executable]]) -> None:
        self.loaded, self.mesh, self.program = loaded, loaded.mesh, loaded.plan.program
        self.frames = dict(enumerate(_Frame(*pair) for pair in work))
        self.totals = Totals(self.mesh)
        self.wholes: dict[Parameter, Tensor] = {}
        self.unreduced: dict[Parameter, Tensor] = {}
        self.rows: list[tuple[Parameter, Tensor, Tensor]] = []
        self.started: dict[Op, list[Any]] = {}

    def run(self, spans: list[Span] | None, trim_heap: bool) -> Totals:
        handlers: dict[str, Callable[[Op, str], None]] = {
            **dict.fromkeys(codes.COMPUTE, self.compute),
            codes.GATHER: self.gather,
            codes.AWAIT_GATHER: self.await_gather,
            codes.FREE: self.free,
            codes.REDUCE: self.reduce,
            codes.REPLICATE: self.replicate,
            codes.AWAIT_REDUCE: self.await_reduce,
            codes.SEND: self.send,
            codes.AWAIT_SEND: self.await_send,
            codes.RECEIVE: self.receive,
            codes.AWAIT_RECEIVE: self.await_receive,
            codes.TIE: self.tie,
        }
        trim_at = self.first_large_op() if trim_heap else None
        hardware = self.mesh.hardware
        events = [] if spans is None else [hardware.record_event(timed=True)]
        for index, (op, label) in enumerate(self.loaded.ops):
            watchdog.activity = label
            if index == trim_at:
                hardware.return_freed_memory()
            handlers[op.code](op, label)
            if events:
                events.append(hardware.record_event(timed=True))
        self.add_rows()
        if spans is not None:
            events[-1].synchronize()
            moments = [events[0].elapsed_time(event) / 1e3 for event in events]
            spans += (Span(op, *ends) for (op, _), ends in zip(self.loaded.ops, pairwise(moments)))
        return self.totals

    def first_large_op(self) -> int:
        """The last moment to trim the heap. Until then it refills pages that need no new fault."""
        for index, (op, _) in enumerate(self.loaded.ops):
            if op.code in codes.COMPUTE and (frame := self.frames.get(op.microbatch)):
                routine = frame.executable.routines.get(Task(op.code, op.subject))
                if routine and routine.largest_bytes(frame.call.sizes) > allocator.LARGEST_KEPT:
                    return index
        return 0

    def begin(self, op: Op, pending: Any) -> None:
        self.started.setdefault(op, []).append(pending)

    def end(self, op: Op, code: str) -> Any:
        return self.started[op.coded(code)].pop(0)

    def compute(self, op: Op, label: str) -> None:
        task = Task(op.code, op.subject)
        frame = self.frames.get(op.microbatch)
        if frame is None:
            self.serve_lookup(task)
            return
        if (routine := frame.executable.routines.get(task)) is None:
            return
        region = routine.region

        def fetch(value: Value) -> Tensor:
            producer = region.inputs[value]
            return frame.tensors[value, producer] if producer else self.outside(value.source, frame)

        results, operands = routine.run(fetch, frame.call.sizes)
        remaining = iter(operands)
        for sink in region.sinks:
            tensors = [next(remaining) for _ in sink.operands]
            if sink.kind == ir.LOOKUP:
                results[sink.target[1]] = lookups.look_up(self.mesh, sink.parameter, tensors[0])
            else:
                self.drain(sink, tensors, sink.operands[0].value in routine.spare, frame)
        for value in region.exports:
            frame.tensors[value, task] = results[value]
        frame.release(region.edges())

    def outside(self, source: Any, frame: _Frame) -> Tensor:
        if isinstance(source, Parameter):
            return self.wholes[source]
        if isinstance(source, GraphInput):
            return frame.call.given[source.position]
        tensor: Tensor = source.tensor if isinstance(source, Buffer) else source
        return tensor

    def drain(self, sink: Sink, tensors: list[Tensor], is_spare: bool, frame: _Frame) -> None:
        target, first = sink.target, tensors[0]
        if sink.kind == ir.PRODUCT:
            total = self.unreduced.get(target)
            self.unreduced[target] = self.mesh.hardware.add_product(
                total, first, tensors[1], target.reduce_dtype
            )
        elif sink.kind == ir.GRADIENT and target in self.unreduced:
            self.unreduced[target].add_(first)
        elif sink.kind == ir.GRADIENT:
            copy = not (is_spare and first.is_contiguous())
            layout = torch.contiguous_format
            self.unreduced[target] = first.to(target.reduce_dtype, copy=copy, memory_format=layout)
        elif sink.kind == ir.SCATTER:
            table, padding = target
            if table not in self.unreduced:
                self.unreduced[table] = first.new_zeros(table.shape, dtype=table.reduce_dtype)
            lookups.scatter_rows(self.mesh, self.unreduced[table], first, tensors[1], padding)
        elif sink.kind == ir.ROWS:
            table, padding = target
            self.rows.append(
                (table, *lookups.return_rows(self.mesh, table, first, tensors[1], padding))
            )
        elif sink.kind == ir.WRITE:
            self.outside(target, frame).copy_(first)
        else:
            self.totals.losses.append(first)

    def serve_lookup(self, task: Task) -> None:
        if table := self.loaded.tables.get(task):
            none = torch.empty(0, dtype=torch.long, device=self.mesh.device)
            if task.kind == "F":
                lookups.look_up(self.mesh, table, none)
            else:
                self.rows.append((table, *lookups.return_rows(self.mesh, table, none, none, -1)))

    def add_rows(self) -> None:
        for table, rows, gradients in self.rows:
            self.mesh.hardware.add_rows(self.totals.of(table), rows, gradients)
        self.rows = []

    def members(self, op: Op, by_pack: Sequence[list[Parameter]]) -> list[Parameter]:
        return [
            parameter for pack in self.program.buckets[op.subject] for parameter in by_pack[pack]
        ]

    def gather(self, op: Op, label: str) -> None:
        self.begin(op, transfer.gather(self.mesh, self.members(op, self.loaded.gathered), label))

    def await_gather(self, op: Op, label: str) -> None:
        wholes = self.end(op, codes.GATHER).wait()
        self.wholes.update(zip(self.members(op, self.loaded.gathered), wholes))

    def free(self, op: Op, label: str) -> None:
        for parameter in self.loaded.gathered[op.subject]:
            del self.wholes[parameter]

    def reduce(self, op: Op, label: str) -> None:
        parameters = self.members(op, self.loaded.trained)
        gradients = [self.unreduced.pop(parameter, None) for parameter in parameters]
        self.begin(op, transfer.Reduction(self.mesh, parameters, gradients, label))

    def replicate(self, op: Op, label: str) -> None:
        self.started[op.coded(codes.REDUCE)][0].replicate()

    def await_reduce(self, op: Op, label: str) -> None:
        self.totals.add(self.end(op, codes.REDUCE))

    def message(self, op: Op) -> tuple[_Frame | None, list[Edge], Communicator, str]:
        frame = self.frames.get(op.microbatch)
        producer, *ends = self.program.messages[op.subject]
        edges = frame.executable.messages[op.subject] if frame else []
        label = f"the result of {self.loaded.plan.describe(Op(*producer, op.microbatch))}"
        return frame, edges, self.loaded.hops[tuple(ends)], label

    def send(self, op: Op, _: str) -> None:
        frame, edges, communicator, label = self.message(op)
        if frame and edges:
            self.begin(
                op, messages.send(communicator, [frame.tensors[edge] for edge in edges], label)
            )
            frame.release(edges)

    def await_send(self, op: Op, label: str) -> None:
        if op.coded(codes.SEND) in self.started:
            self.end(op, codes.SEND).wait()

    def receive(self, op: Op, _: str) -> None:
        frame, edges, communicator, label = self.message(op)
        if frame and edges:
            metas = [value.meta.concrete(frame.call.sizes) for value, _ in edges]
            self.begin(
                op, messages.receive(communicator, metas, label).then(lambda got: zip(edges, got))
            )

    def await_receive(self, op: Op, label: str) -> None:
        if op.coded(codes.RECEIVE) in self.started:
            self.frames[op.microbatch].tensors.update(self.end(op, codes.RECEIVE).wait())

    def tie(self, op: Op, label: str) -> None:
        self.add_rows()
        communicator = self.loaded.ties[self.program.owners[op.subject]]
        for parameter in self.loaded.trained[op.subject]:
            part = self.totals.of(parameter).contiguous()
            self.totals.gradients[parameter] = communicator.all_reduce([part], label).wait()[0]
