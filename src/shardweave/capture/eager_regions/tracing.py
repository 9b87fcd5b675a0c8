"""Records each call of an eager module as a node, with a node for its backward."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardweave import _torch
from shardweave.capture import batches
from shardweave.capture.eager_regions.arguments import Arguments, Surprise, Template
from shardweave.capture.eager_regions.effects import Attribute, Attributes, noting_reads
from shardweave.capture.eager_regions.nodes import Backward, Forward, RandomState
from shardweave.capture.eager_regions.probing import Operand, Prober
from shardweave.capture.eager_regions.reaching import Reach
from shardweave.capture.eager_regions.running import ModuleCall
from shardweave.capture.example import CaptureTarget
from shardweave.capture.guards import Snapshot
from shardweave.capture.obstacles import CannotRunAlone, Findings
from shardweave.capture.recorder import Recorder
from shardweave.capture.values import Values
from shardweave.ir import SYMBOLIC, Entry, Tally, TensorMeta, Value, aten
from shardweave.state.tensors.operands import tensors_in


class EagerRegions(TorchFunctionMode):
    """For one trace. As a mode, it notices if the step uses a tensor that a probe has left behind."""

    def __init__(self, target: CaptureTarget, recorder: Recorder, values: Values) -> None:
        super().__init__()
        self._target, self._recorder, self._values = target, recorder, values
        self._prober, self.reach = Prober(values.symbols), Reach(recorder)
        self._random = RandomState(target.sharding.mesh.hardware.generators)
        self._at_start: dict[nn.Module, list[object]] = {}
        self._reads: dict[nn.Module, set[Attribute]] = {}  # Of stateful modules, by the step.
        self._passed: list[tuple[Forward, Tensor, Value]] = []  # Into a call or out of it.
        self.surprises: list[Tally] = []
        self.called: set[str] = set()

    @contextlib.contextmanager
    def replacing(self, findings: Findings) -> Iterator[None]:
        """In here the eager modules are not traced, but recorded as nodes."""
        modules = {name: self._target.sharding.model.get_submodule(name) for name in findings.eager}
        with contextlib.ExitStack() as stack:
            for name, module in modules.items():
                state, original = vars(module), module.forward
                stack.callback(*_restorer(state))
                state["forward"] = functools.partial(self._call, name, module, original)
                if name in findings.stateful:
                    reads = noting_reads(module, lambda: self._recorder.is_paused)
                    self._reads[module] = stack.enter_context(reads)
            with self._recorder.paused():
                self._at_start = {each: self._snapshot(each).facts for each in modules.values()}
            if modules:
                stack.enter_context(self)
            yield
        for forward, tensor, value in self._passed:
            forward.is_edited |= self._recorder.ref(tensor).value is not value

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for tensor in () if self._recorder.is_paused else tensors_in([*args, *kwargs.values()]):
            if name := self._prober.maker_of(tensor):
                self._rule_out(name, "the step uses a tensor that it computes and does not return")
        return function(*args, **kwargs)

    def _rule_out(self, name: str, reason: str) -> NoReturn:
        self._values.stop(CannotRunAlone(name, reason), f"{name} cannot run eagerly: {reason}")

    def _snapshot(self, root: object) -> Snapshot:
        target, own = self._target, [self, self._recorder, *self._reads.values()]
        return Snapshot({"root": root}, target.authors, target.sharding, leaving_out=own)

    def _call(
        self,
        name: str,
        module: nn.Module,
        function: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        recorder, sharding = self._recorder, self._target.sharding
        if recorder.is_paused:  # Another eager module calls it.
            return function(*args, **kwargs)
        arguments, inside = Arguments(args, kwargs), set(module.modules())
        leaves = {id(leaf): leaf for leaf in arguments.leaves()}.values()
        given = [leaf for leaf in leaves if isinstance(leaf, (Tensor, *SYMBOLIC))]
        parameters = [p for p in sharding.parameters if any(m in inside for m, _ in p.slots)]
        buffers = [b for b in sharding.buffers if any(m in inside for m, _ in b.slots)]
        weights = [parameter.registered for parameter in parameters]
        operands = [*given, *weights, *(buffer.tensor for buffer in buffers)]
        if any(parameter.encoding for parameter in parameters):
            self._rule_out(name, "it has quantised weights")
        device, has_gradients = sharding.mesh.device.type, torch.is_grad_enabled()
        is_trained = [has_gradients and getattr(each, "requires_grad", False) for each in operands]
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        description = repr((_outline(arguments), is_trained, has_gradients, autocast))
        known: list[Any] = [
            self._known(each) if isinstance(each, Tensor) else each for each in operands
        ]
        try:
            with recorder.paused():
                template = Template(arguments, given, self._is_traced)
                call = ModuleCall(
                    *(name, module, function, sharding, parameters, buffers),
                    *(template, is_trained, has_gradients, autocast),
                )
                forward = self._probed(call, arguments, given, known, description)
        except Surprise as surprise:
            self._rule_out(name, str(surprise))
        except Exception as error:
            self._rule_out(name, f"on made-up inputs it raises {type(error).__name__}: {error}")
        self.called.add(name)
        record: Callable[..., Sequence[Tensor]] = _Recorded.apply
        results = record(self, forward, *operands)
        returned = len(results) - len(buffers)
        for tensor in tensors_in([*given, *results[:returned]]):
            self._passed.append((forward, tensor, recorder.ref(tensor).value))
        with torch.no_grad():
            for buffer, left in zip(buffers, results[returned:]):
                buffer.tensor.copy_(left)
        return batches.with_tensors(forward.behaviour.form, results[:returned])

    def _known(self, tensor: Tensor) -> Operand:
        ref, values = self._recorder.ref(tensor), self._values
        return Operand(ref.meta, values.compute(ref) if values.can_compute(ref) else None)

    def _is_traced(self, tensor: Tensor) -> bool:
        return isinstance(tensor, _torch.FakeTensor) or bool(self._prober.maker_of(tensor))

    def _probed(
        self,
        call: ModuleCall,
        arguments: Arguments,
        given: Sequence[object],
        known: Sequence[Operand | torch.SymInt],
        description: str,
    ) -> Forward:
        def as_given(real: Sequence[Any]) -> Arguments:
            replacements = dict(zip(map(id, given), real))

            def replaced(leaf: object) -> object:
                return replacements.get(id(leaf), leaf)

            filled: Arguments = batches.map_tensors(replaced, arguments, others=replaced)
            return filled

        before = self._snapshot(call.module)
        if before.facts != self._at_start[call.module]:
            raise Surprise("the step changes its attributes or hooks before calling it")
        _refuse_other_weights(
            call, self._snapshot([call.module, arguments.objects(), arguments.modules()])
        )
        settings_of = functools.partial(_settings_of, self._target)
        attributes, watched = Attributes(call.module), self._reads.get(call.module)
        behaviour, results, effort = self._prober.probe(call, known, as_given, settings_of, watched)
        if watched is not None:
            attributes.restore()
        after = self._snapshot(call.module)
        if after.settings() != before.settings():
            raise Surprise("it changes Python state")
        self._at_start[call.module] = after.facts
        return Forward(self._target, call, behaviour, effort, self._random, results, description)

    def record_forward(self, forward: Forward, operands: Sequence[Any]) -> list[Tensor]:
        """The token, and then the results."""
        recorder = self._recorder
        with recorder.paused():
            metas = list(map(TensorMeta.of, self._random()))
        states = recorder.run_opaque(self._random, (), metas, is_random=True)
        flag = TensorMeta.contiguous([1], torch.float64, recorder.device)
        arguments = states, list(operands), *(list(meta.shape) for meta in forward.results)
        token, surprise, *results = recorder.run_opaque(
            forward, arguments, [forward.token(), flag, *forward.results]
        )
        recorder.nodes[-1].once = forward.call.module in self._reads
        if not recorder.backward:
            entries = (Entry("surprise", forward.call.name),)
            self.surprises.append(Tally(*recorder.output(surprise), entries))
        return [token, *results]

    def record_backward(
        self,
        forward: Forward,
        saved: Sequence[Tensor],
        metas: Sequence[TensorMeta],
        gradients: Sequence[Tensor | None],
    ) -> list[Tensor]:
        """A gradient for each trained operand, which `metas` describe."""
        recorder, (token, *weights) = self._recorder, saved
        if (injections := recorder.injections) is None:
            self._rule_out(forward.call.name, "loss_fn itself differentiates it")
        gradients = [None if each is None else injections.weighted(each) for each in gradients]
        reached = [None if each is None else self._reached(each) for each in gradients]
        shapes = (list(meta.shape) for meta in metas)
        arguments = token, injections.weight, weights, gradients, reached, *shapes
        flags = TensorMeta.contiguous([len(metas)], torch.float64, recorder.device)
        made = recorder.run_opaque(Backward(forward, metas), arguments, [flags, *metas])
        vector, *values = (recorder.ref(each).value for each in made)
        self.reach.note(vector, values, made[0])
        return made[1:]

    def _reached(self, gradient: Tensor) -> Tensor | None:
        """A number that is zero if the gradient only stands in for none. None if it never does."""
        run = self._recorder.run
        flags = [
            run(aten.select.int, self.reach.vectors[flag.vector], 0, flag.position)
            for flag in self.reach.flags_of(self._recorder.ref(gradient))
        ]
        return functools.reduce(functools.partial(run, aten.add.Tensor), flags) if flags else None


class _Recorded(torch.autograd.Function):
    """Gives the two nodes their places in the traced forward and backward."""

    @staticmethod
    def forward(ctx: Any, regions: EagerRegions, forward: Forward, *operands: Any) -> Any:
        call = forward.call
        token, *results = regions.record_forward(forward, operands)
        trained = [each for each, wanted in zip(operands, call.is_trained) if wanted]
        ctx.regions, ctx.op = regions, forward
        ctx.metas = [TensorMeta.contiguous(each.shape, each.dtype, each.device) for each in trained]
        ctx.save_for_backward(token, *call.split(operands)[1])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*results[len(results) - len(call.buffers) :])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        found = iter(ctx.regions.record_backward(ctx.op, ctx.saved_tensors, ctx.metas, gradients))
        return None, None, *(next(found) if wanted else None for wanted in ctx.op.call.is_trained)


def _refuse_other_weights(call: ModuleCall, reachable: Snapshot) -> None:
    """A branch that no probe takes might use them, and they are not gathered for it."""
    own = {id(each) for each in (*call.module.modules(), *(p.tensor for p in call.parameters))}
    for item in reachable.objects():
        is_weight = isinstance(item, nn.Parameter) and not isinstance(item, _torch.FakeTensor)
        holds_any = isinstance(item, nn.Module) and any(
            _torch.parameter_slots(item) or _torch.buffer_slots(item)
        )
        if (is_weight or holds_any) and id(item) not in own:
            raise Surprise("it can reach the weights of another module")


def _restorer(state: dict[str, Any]) -> tuple[Any, ...]:
    if "forward" in state:
        return state.__setitem__, "forward", state["forward"]
    return state.pop, "forward"


def _outline(arguments: Arguments) -> object:
    """For an audit, which sees the operands in the graph."""

    def outlined(leaf: object) -> object:
        return leaf if isinstance(leaf, int | float | str | None) else type(leaf).__name__

    return batches.map_tensors(outlined, arguments, others=outlined)


def _settings_of(target: CaptureTarget, arguments: Arguments) -> object:
    objects = arguments.objects()
    return Snapshot({"arguments": objects}, target.authors).settings() if objects else None
