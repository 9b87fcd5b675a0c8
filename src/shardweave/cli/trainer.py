"""One rank of `shardweave train`."""

import math
import operator
import os
import shutil
import signal
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardweave import api
from shardweave.checkpoint.exporting import export
from shardweave.checkpoint.loading import load
from shardweave.checkpoint.saving import finish_saves, save
from shardweave.cli import corpus, language
from shardweave.cli.display import Display
from shardweave.cli.preparation import prepare
from shardweave.cli.runs import Metrics, Run, write_atomically
from shardweave.cli.settings import Arithmetic, Settings
from shardweave.errors import CheckpointError, PlanError, ShardweaveError, UsageError
from shardweave.mesh import data_rank, init
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.runtime.step import Step
from shardweave.state.clipping import clip_grad_norm_
from shardweave.state.state_dicts import full_state_dict
from shardweave.wrap.precision import Precision

_MOST_SKIPPED_IN_A_ROW = 5
_RECORDED_STEP = 3  # The step whose timeline goes into plan.html.
_EXPORT_FILE_BYTES = 2 * 10**9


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
        self.display = Display(self.is_rank0, settings.steps)
        torch.manual_seed(settings.seed)
        with self.mesh.control.together("building the model"):
            if not self.run.tokens.exists():
                raise UsageError(
                    f"This host cannot see {self.run.tokens}. Put --output on a shared file system."
                )
            self.signature = self.run.signature()
            self.data = corpus.Sequences(
                self.run.tokens, settings.seq_len, settings.global_batch, settings.seed
            )
            built = language.build(settings.model, settings.lora_rank)
        self.model, self.is_pretrained = built.model, built.is_pretrained
        self.step = self._parallelize(built.weights, self._choose_arithmetic())
        self.optimizer = _adamw(self.model, settings.weight_decay)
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

    def _parallelize(self, weights: Path | None, arithmetic: Arithmetic) -> Step:
        options = step_options(self.settings, arithmetic)
        # The same flags get the same plan, and so the same rounding, when the run is resumed.
        plan_file = self.run.plan(options, self.mesh.layout)
        found = plan_file.read_text() if plan_file.exists() else None
        saved_plan = self.mesh.control.share("reading the plan", found)[0]
        example = self.data.for_step(1, self.data_rank)

        def parallelize(plan: str | None) -> Step:
            arguments = self.model, language.loss, example, self.device_mesh
            return api.parallelize(*arguments, weights=weights, plan=plan, **options)

        self.display.say("Capturing, planning and compiling the step.")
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

    def _resume(self) -> None:
        """Load the newest checkpoint that loads. If this raises, the run's folder is unchanged."""
        resumption = self.run.resumption()
        resumption = self.mesh.control.share("looking for checkpoints", resumption)[0]
        unloadable: dict[int, CheckpointError] = {}
        for candidate in resumption["candidates"]:
            try:
                self.done = self._load(candidate["path"])
                break
            except CheckpointError as error:
                unloadable[candidate["step"]] = error
        if not self.done and not resumption["may_start_afresh"]:
            raise self._refusal_to_start_afresh(unloadable)
        if self.done > self.settings.steps:
            raise UsageError(
                f"{self.run.folder} is already at step {self.done}. Raise --steps to go on."
            )
        with self.mesh.control.together("resuming"):
            if self.is_rank0:
                for step, reason in unloadable.items():
                    self.display.say(f"Skipping the checkpoint of step {step}. {reason}")
                    self.display.say(f"It is kept as {self.run.set_aside(step)}.")
                self.run.rewind_metrics(self.done)
        if self.done:
            self.display.say(f"Resuming after step {self.done}.")

    def _refusal_to_start_afresh(self, unloadable: Mapping[int, CheckpointError]) -> Exception:
        if unloadable:
            return CheckpointError(
                f"No checkpoint of {self.run.folder} loads, and all are left as they are. "
                f"{unloadable[max(unloadable)]} To start afresh, choose another --output."
            )
        return UsageError(
            f"{self.run.folder} has no checkpoint, and starting afresh would overwrite "
            f"{self.run.model}. To train that further, pass it as --model, with another --output."
        )

    def _load(self, path: str) -> int:
        """Returns the checkpoint's step."""
        extra = load(path, self.model, self.optimizer)
        has_step = isinstance(extra, dict) and "step" in extra
        # The first release's checkpoints do not name their run.
        if not has_step or extra.get("run", self.signature) != self.signature:
            raise CheckpointError(f"{path} was saved by another run.")
        return int(extra["step"])

    def _held_out_loss(self) -> float | None:
        self.model.eval()
        losses = [float(self.step.evaluate(batch)) for batch in self.data.held_out(self.data_rank)]
        self.model.train()
        return _finite(sum(losses) / len(losses))

    def _train_one_step(self) -> Metrics:
        settings, number = self.settings, self.done + 1
        began = time.perf_counter()
        rate = settings.learning_rate(number, self.is_pretrained)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        batch = self.data.for_step(number, self.data_rank)
        is_recorded = number == _RECORDED_STEP and self.step.is_captured
        loss = float(self.step.record(batch) if is_recorded else self.step(batch))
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
        return {
            "step": number,
            "loss": _finite(loss),
            "gradient_norm": _finite(norm),
            "learning_rate": rate,
            "skipped": self.skipped_in_a_row > 0,
            "tokens_per_second": round(settings.global_batch * settings.seq_len / seconds, 1),
            "peak_memory_bytes": self.mesh.hardware.high_water_bytes(),
        }

    def _save(self, wait: bool) -> None:
        finish_saves()
        self._prune()
        if self.is_rank0:
            self.run.note_save(self.done)
        path, extra = self.run.checkpoint(self.done), {"step": self.done, "run": self.signature}
        save(path, self.model, self.optimizer, extra, asynchronous=not wait)
        if wait:
            self._prune()

    def _prune(self) -> None:
        """Only while no save is in progress."""
        if self.is_rank0:
            self.run.note_saves_finished()
            self.run.prune(self.done, self.settings.keep)

    def _on_signal(self, *_: object) -> None:
        self.is_signalled = True

    def _is_any_rank_signalled(self) -> bool:
        control = self.mesh.control
        return bool(control.fold("checking for a signal", self.is_signalled, operator.or_))

    def _raise_if_diverged(self) -> None:
        if self.skipped_in_a_row >= min(_MOST_SKIPPED_IN_A_ROW, self.settings.steps):
            finish_saves()
            raise ShardweaveError(
                f"The loss or its gradient was not finite in {self.skipped_in_a_row} steps in a "
                f"row, up to step {self.done}. Lower --lr, or check the model's weights."
            )

    def train(self) -> None:
        """Resume, train to the last step and write the model. On a signal, save and stop early."""
        settings = self.settings
        self._resume()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        initial_loss = None if self.done else self._held_out_loss()
        if initial_loss is not None:
            self.display.say(f"Held-out loss before training: {initial_loss:.4f}")
        with self.display.bar:
            while self.done < settings.steps:
                row = self._train_one_step()
                if self.done == 1 and initial_loss is not None:
                    row["initial_held_out_loss"] = initial_loss
                is_last = self.done == settings.steps
                is_stopped = not is_last and self._is_any_rank_signalled()
                is_saved = is_last or is_stopped or self.done % settings.save_every == 0
                if is_last or self.done % settings.eval_every == 0:
                    row["held_out_loss"] = self._held_out_loss()
                if self.is_rank0:
                    self.run.log(row, durably=is_saved)
                    self.display.show(row)
                self._raise_if_diverged()
                if is_saved:
                    self._save(wait=is_last or is_stopped)
                if is_stopped:
                    self.display.say(
                        f"Stopped and saved after step {self.done}. Run the same command to resume."
                    )
                    return
        self._write_model()

    def _write_model(self) -> None:
        """Write model/: with LoRA the adapters, and otherwise an export of the last checkpoint."""
        # All ranks take part in the gather.
        state = full_state_dict(self.model, rank0_only=True) if self.settings.lora_rank else None
        if not self.is_rank0:
            return
        draft = self.run.folder / ".model.draft"
        shutil.rmtree(draft, ignore_errors=True)
        if state:
            self.model.save_pretrained(str(draft), state_dict=state, save_embedding_layers=False)
        else:
            export(self.run.checkpoint(self.done), draft, _EXPORT_FILE_BYTES)
        shutil.copytree(self.run.tokenizer, draft, dirs_exist_ok=True)
        if not state:
            language.copy_generation_config(self.settings.model, draft)
        shutil.rmtree(self.run.model, ignore_errors=True)
        draft.replace(self.run.model)
        self.display.say(f"Wrote {self.run.model}.")
        if self.settings.model is None:
            self.display.say(f"\nA sample:\n{language.sample(self.run.model, 'The')}")
