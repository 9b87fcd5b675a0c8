"""One rank of `shardweave train`."""

import math
import operator
import os
import signal
import time
from pathlib import Path
from typing import TypedDict

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardweave import api
from shardweave.checkpoint.saving import finish_saves
from shardweave.cli import architectures, language, results, rewinding, utilisation
from shardweave.cli.data import packing
from shardweave.cli.data.batches import Batch, Batches
from shardweave.cli.data.sequences import Sequences
from shardweave.cli.display import Display
from shardweave.cli.preparation import prepare
from shardweave.cli.reporting import Reporter
from shardweave.cli.runs import Metrics, Run, write_atomically
from shardweave.cli.saves import Saves
from shardweave.cli.settings import Arithmetic, Settings
from shardweave.devices.peaks import peak_tflops
from shardweave.errors import PlanError, ShardweaveError, UsageError
from shardweave.mesh import data_rank, init
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.report.units import counted
from shardweave.runtime.step import Step
from shardweave.state.clipping import clip_grad_norm_
from shardweave.state.state_dicts import full_state_dict
from shardweave.wrap.precision import Precision

_MOST_SKIPPED_IN_A_ROW = 5
_RECORDED_STEP = 3  # The step whose timeline goes into plan.html.


def train_rank(settings: Settings, prepared: bool) -> None:
    """Train as this rank. Unless a launcher has `prepared` the run's folder, rank 0 does."""
    layout = settings.layout(int(os.environ["WORLD_SIZE"]))
    device_mesh = init(**layout.sizes(), device=settings.device, timeout=settings.timeout)
    control = ParallelMesh.of(device_mesh).control
    control.agree("starting to train", {"flags": vars(settings)})
    lock = None
    with control.together("preparing the data"):
        if not prepared and control.index == 0:
            lock = prepare(settings, len(control.ranks))
    Trainer(settings, device_mesh).train()
    if lock:
        lock.close()


class StepOptions(TypedDict):
    """The options of `parallelize` that flags set. Their keys and values name the saved plan."""

    microbatches: int
    schedule: str
    precision: Precision | None
    recompute: str
    memory_budget: str | None
    compile: bool | str


def step_options(settings: Settings, arithmetic: Arithmetic) -> StepOptions:
    return {
        "microbatches": settings.microbatch_count,
        "schedule": settings.schedule,
        "precision": Precision(torch.bfloat16) if arithmetic.bf16 else None,
        "recompute": settings.recompute,
        "memory_budget": settings.memory_budget,
        "compile": "auto" if settings.compile is None else settings.compile,
    }


def _adamw(model: nn.Module, weight_decay: float) -> torch.optim.AdamW:
    """Only matrices decay: not biases, nor the scales of norms."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


class Trainer:
    """This rank's model, optimizer and training loop.

    All ranks skip, save and stop at the same steps. Only rank 0 prints, or writes any file of the
    run's folder other than its part of a checkpoint.
    """

    def __init__(self, settings: Settings, device_mesh: DeviceMesh) -> None:
        self.settings, self.run = settings, Run(Path(settings.output))
        self.device_mesh = device_mesh
        self.mesh, self.data_rank = ParallelMesh.of(device_mesh), data_rank(device_mesh)
        self.is_rank0 = self.mesh.control.index == 0
        self.display = Display(self.is_rank0)
        torch.manual_seed(settings.seed)
        with self.mesh.control.together("building the model"):
            if not self.run.tokens.exists():
                raise UsageError(
                    f"This host cannot see {self.run.tokens}. Put --output on a shared file system."
                )
            built = language.build(settings.model, settings.lora_rank)
        self.model, self.is_pretrained = built.model, built.is_pretrained
        self.work = utilisation.work_of(self.model)
        self.arithmetic = self._choose_arithmetic()
        self.peak_tflops = settings.peak_tflops or peak_tflops(
            self.mesh.hardware.model(), *self.arithmetic
        )
        self.data: Batches
        if self.run.is_chat():
            collator = packing.Collator(
                self.run.seq_len(), settings.global_batch, architectures.may_pack(self.model)
            )
            self.step = self._parallelize(built.weights, collator([], self.data_rank))
            self.data = self._pack(collator)
        else:
            self.data = Sequences(
                *self.run.token_files(), self.run.seq_len(), settings.global_batch, settings.seed
            )
            self.step = self._parallelize(built.weights, self.data.for_step(1, self.data_rank))
        self.steps = settings.step_count(self.data.steps_per_epoch)
        self.optimizer = _adamw(self.model, settings.weight_decay)
        self.saves = Saves(self.run, self.mesh, self.model, self.optimizer, settings.keep)
        self.done = 0  # Steps, the skipped ones included.
        self.skipped_in_a_row = 0
        self.is_signalled = False

    def _choose_arithmetic(self) -> Arithmetic:
        control, occasion = self.mesh.control, "choosing the precision"
        prefers_bf16 = control.fold(occasion, self.mesh.hardware.prefers_bf16(), operator.and_)
        chosen = None
        with control.together(occasion):
            if self.is_rank0:
                began_with = self.run.arithmetic()
                chosen = self.settings.arithmetic(began_with, prefers_bf16)
                if began_with is None:
                    self.run.record_arithmetic(chosen)
        arithmetic = Arithmetic(*control.share(occasion, chosen)[0])
        described = "bf16" if arithmetic.bf16 else "fp32"
        if arithmetic.tf32 and self.mesh.hardware.allow_tf32():
            described += ", with TF32"
        self.display.say(f"Computing in {described}.")
        return arithmetic

    def _parallelize(self, weights: Path | None, example: Batch) -> Step:
        options = step_options(self.settings, self.arithmetic)
        # The same flags get the same plan, and so the same rounding, when the run is resumed.
        plan_file = self.run.plan(options, self.mesh.layout)
        found = plan_file.read_text() if plan_file.exists() else None
        saved_plan = self.mesh.control.share("reading the plan", found)[0]

        def parallelize(plan: str | None) -> Step:
            arguments = self.model, language.loss, example.own, self.device_mesh
            return api.parallelize(*arguments, weights=weights, plan=plan, **options)

        self.display.say(
            "Capturing and planning the step."
            if options["compile"] is False
            else "Capturing, planning and compiling the step."
        )
        try:
            step = parallelize(saved_plan)
        except PlanError:
            if saved_plan is None:
                raise
            step = parallelize(None)
        if step.is_captured and self.is_rank0:
            write_atomically(plan_file, step.plan.to_json())
            self.display.say(step.plan)
        return step

    def _pack(self, collator: packing.Collator) -> packing.PackedRows:
        """Conversations share rows if the model keeps them apart. A run finds that out only once."""
        control = self.mesh.control
        is_packed = control.share("reading how the data is packed", self.run.is_packed())[0]
        if is_packed is None:
            is_packed = packing.keeps_apart(
                lambda rows: self._evaluate(collator(rows, self.data_rank)),
                collator,
                self.model.config.get_text_config().vocab_size,
                is_fp32=not any(self.arithmetic),
            )
            if self.is_rank0:
                self.run.record_packing(is_packed)
        data = packing.PackedRows(*self.run.token_files(), collator, self.settings.seed, is_packed)
        rows = f"{counted(data.rows, 'row')} of {collator.length:,} tokens, {data.filled_share:.0%} full"
        if is_packed:
            self.display.say(f"The conversations are packed into {rows}.")
        else:
            self.display.say(
                f"This model would mix up conversations that share a row, so they take {rows}."
            )
        return data

    def _evaluate(self, batch: Batch) -> float:
        self.model.eval()
        loss = float(self.step.evaluate(batch.own))
        self.model.train()
        return loss

    def _held_out_loss(self) -> float | None:
        total, scored = 0.0, 0
        for batch in self.data.held_out(self.data_rank):
            total += self._evaluate(batch) * batch.scored
            scored += batch.scored
        return _finite(total / scored)

    def _train_one_step(self) -> Metrics:
        settings, number = self.settings, self.done + 1
        began = time.perf_counter()
        rate = settings.learning_rate(number, self.steps, self.is_pretrained)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        batch = self.data.for_step(number, self.data_rank)
        is_recorded = number == _RECORDED_STEP and self.step.is_captured
        loss = float(self.step.record(batch.own) if is_recorded else self.step(batch.own))
        norm = float(clip_grad_norm_(self.model, settings.clip or math.inf))
        # Both numbers are global, so all ranks skip together.
        if math.isfinite(loss + norm):
            self.skipped_in_a_row = 0
            self.optimizer.step()
        else:
            self.skipped_in_a_row += 1
        self.optimizer.zero_grad()
        self.done = number
        seconds = time.perf_counter() - began
        if is_recorded and self.is_rank0:
            self.step.plan.to_html(self.run.timeline)
        row: Metrics = {
            "step": number,
            "epoch": round(number / self.data.steps_per_epoch, 4),
            "loss": _finite(loss),
            "gradient_norm": _finite(norm),
            "learning_rate": rate,
            "skipped": self.skipped_in_a_row > 0,
            "tokens_per_second": round(sum(batch.lengths) / seconds, 1),
            "peak_memory_bytes": self.mesh.hardware.high_water_bytes(),
        }
        if self.peak_tflops:
            possible = self.peak_tflops * 1e12 * len(self.mesh.control.ranks) * seconds
            row["model_flops_utilisation"] = self.work.flops(batch.lengths) / possible
        return row

    def _on_signal(self, *_: object) -> None:
        self.is_signalled = True

    def _is_any_rank_signalled(self) -> bool:
        control = self.mesh.control
        return bool(control.fold("checking for a signal", self.is_signalled, operator.or_))

    def _raise_if_diverged(self, row: Metrics) -> None:
        if self.skipped_in_a_row >= min(_MOST_SKIPPED_IN_A_ROW, self.steps):
            cause = (
                f"The loss or its gradient was not finite in {self.skipped_in_a_row} steps in a row, "
                f"up to step {self.done}."
            )
        elif self.done == self.steps and row["held_out_loss"] is None:
            cause = "The held-out loss is not finite after the last step, so no model is written."
        else:
            return
        finish_saves()
        if self.skipped_in_a_row == self.done:
            advice = "No step has changed the weights, so check those, or try --no-bf16."
        else:
            sound = max(rewinding.sound_steps(self.run), default=0)
            advice = (
                f"Run the command again with an --lr below "
                f"{self.settings.peak_learning_rate(self.is_pretrained):g}, and it goes on from "
                f"{f'the checkpoint of step {sound}' if sound else 'the start'}. --from-step "
                "chooses another checkpoint."
            )
        raise ShardweaveError(f"{cause} {advice}")

    def train(self) -> None:
        """Resume, train to the last step and write the model. On a signal, save and stop early."""
        settings = self.settings
        self.done = self.saves.resume(self.steps)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        reporter = Reporter(self.run, self.steps, settings.tensorboard) if self.is_rank0 else None
        epochs = self.steps / self.data.steps_per_epoch
        passes = "1 epoch" if epochs == 1 else f"{epochs:.3g} epochs"
        self.display.say(f"Training for {counted(self.steps, 'step')}, or {passes}.")
        initial_loss = None if self.done else self._held_out_loss()
        if initial_loss is not None:
            self.display.say(f"Held-out loss before training: {initial_loss:.4f}")
        with self.display.training(self.done, self.steps) as show:
            while self.done < self.steps:
                row = self._train_one_step()
                if self.done == 1 and initial_loss is not None:
                    row["initial_held_out_loss"] = initial_loss
                is_last = self.done == self.steps
                is_stopped = not is_last and self._is_any_rank_signalled()
                # Checkpoints of a run that is diverging would push out the sound ones.
                is_due = self.done % settings.save_every == 0 and not row["skipped"]
                is_saved = is_last or is_stopped or is_due
                if is_last or self.done % settings.eval_every == 0:
                    row["held_out_loss"] = self._held_out_loss()
                if reporter:
                    reporter.log(row, is_saved)
                    show(row)
                self._raise_if_diverged(row)
                if is_saved:
                    self.saves.save(self.done, wait=is_last or is_stopped)
                if is_stopped:
                    self.display.say(
                        f"Stopped and saved after step {self.done}. Run the same command to resume."
                    )
                    return
        if reporter:
            reporter.flush()
            self.display.say(reporter.verdict())
        self._write_results()

    def _write_merged(self) -> None:
        try:
            results.write_model(self.run, self.done, self.settings.model, self.run.merged)
        except UsageError as error:  # As on a quantised base. The adapters serve all the same.
            self.display.say(f"No merged model was written. {error}")
        else:
            self.display.say(f"Wrote the merged model to {self.run.merged}.")

    def _write_results(self) -> None:
        run, settings = self.run, self.settings
        # All ranks take part in the gather.
        state = full_state_dict(self.model, rank0_only=True) if settings.lora_rank else None
        if not self.is_rank0:
            return
        if state:
            results.write_adapters(run, self.model, state)
            self.display.say(f"Wrote the adapters to {run.model}.")
            if settings.merge:
                state.clear()
                self._write_merged()
        else:
            results.write_model(run, self.done, settings.model, run.model)
            self.display.say(f"Wrote {run.model}.")
        if settings.model is None and not run.is_chat():
            self.display.say(f"\nA sample:\n{language.sample(run.model, 'The')}")
