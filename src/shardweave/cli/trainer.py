"""One rank of `shardweave train`."""

import math
import operator
import os
import shutil
import signal
import time
from pathlib import Path
from typing import Any

import torch

from shardweave import api
from shardweave.cache import digest
from shardweave.checkpoint.exporting import export
from shardweave.checkpoint.loading import load
from shardweave.checkpoint.saving import finish_saves, save
from shardweave.cli import corpus, language
from shardweave.cli.display import Display
from shardweave.cli.preparation import prepare
from shardweave.cli.runs import Run, write_whole
from shardweave.cli.settings import Arithmetic, Settings
from shardweave.errors import CheckpointError, PlanError, ShardweaveError, UsageError
from shardweave.mesh import data_rank, init
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.runtime.step import Step
from shardweave.state.clipping import clip_grad_norm_
from shardweave.state.state_dicts import full_state_dict
from shardweave.wrap.precision import Precision

_MOST_SKIPPED_IN_A_ROW = 5
_RECORDED_STEP = 3
_EXPORT_FILE_BYTES = 2 * 10**9


def train_rank(settings: Settings, prepared: bool) -> None:
    layout = settings.layout(int(os.environ["WORLD_SIZE"]))
    device_mesh = init(**layout.sizes(), device=settings.device, timeout=settings.timeout)
    control = ParallelMesh.of(device_mesh).control
    control.agree("starting to train", {"flags": vars(settings)})
    with control.together("preparing the data"):
        lock = None if prepared or control.index else prepare(settings, len(control.ranks))
    Trainer(settings, device_mesh).train()
    if lock:
        lock.close()


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


class Trainer:
    def __init__(self, settings: Settings, device_mesh: Any) -> None:
        self.settings, self.run = settings, Run(Path(settings.output))
        self.device_mesh = device_mesh
        self.mesh, self.data_rank = ParallelMesh.of(device_mesh), data_rank(device_mesh)
        self.is_first = not self.mesh.control.index
        self.display = Display(self.is_first, settings.steps)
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
            self.model, weights, self.pretrained = language.build(
                settings.model, settings.lora_rank
            )
        self.arithmetic = self._choose_arithmetic()
        self.step = self._parallelize(weights)
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in trained if p.dim() > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        self.done = self.skipped = 0
        self.stopping = False

    def _choose_arithmetic(self) -> Arithmetic:
        control, occasion = self.mesh.control, "choosing the precision"
        prefers_bf16 = control.fold(occasion, self.mesh.hardware.prefers_bf16(), operator.and_)
        chosen = None
        with control.together(occasion):
            if self.is_first:
                began_with = self.run.arithmetic()
                chosen = self.settings.arithmetic(began_with, prefers_bf16)
                if began_with is None:
                    self.run.begin_with(chosen)
        arithmetic = Arithmetic(*control.share(occasion, chosen)[0])
        is_tf32 = arithmetic.tf32 and self.mesh.hardware.allow_tf32()
        self.display.say(
            f"Computing in {'bf16' if arithmetic.bf16 else 'fp32'}{', with TF32' * is_tf32}."
        )
        return arithmetic

    def _parallelize(self, weights: Path | None) -> Step:
        settings = self.settings
        options: dict[str, Any] = {
            "microbatches": settings.parts,
            "schedule": settings.schedule,
            "precision": Precision(torch.bfloat16) if self.arithmetic.bf16 else None,
            "recompute": settings.recompute,
            "memory_budget": settings.memory_budget,
            "compile": "auto" if settings.compile is None else settings.compile,
        }
        # The same flags get the same plan, and so the same rounding, when the run is resumed.
        layout = self.mesh.layout
        name = digest([options, [layout.pipeline, layout.replicate, layout.shard]])
        saved = self.run.folder / f"plan-{name[:8]}.json"
        plan = self.mesh.control.share(
            "reading the plan", saved.read_text() if saved.exists() else None
        )[0]
        arguments = (
            self.model,
            language.loss,
            self.data.for_step(1, self.data_rank),
            self.device_mesh,
        )
        self.display.say("Capturing, planning and compiling the step.")
        try:
            step = api.parallelize(*arguments, weights=weights, plan=plan, **options)
        except PlanError:
            if plan is None:
                raise
            step = api.parallelize(*arguments, weights=weights, **options)
        if step.is_captured and self.is_first:
            write_whole(saved, step.plan.to_json())
            self.display.say(step.plan)
        return step

    def _resume(self) -> None:
        own = [(step, str(path)) for step, path in self.run.resumable()]
        has_any, has_model = bool(self.run.checkpoints()), self.run.model.exists()
        found, has_any, has_model = self.mesh.control.share(
            "looking for checkpoints", [own, has_any, has_model]
        )[0]
        if has_model and not found:
            raise UsageError(
                f"{self.run.folder} has no checkpoint, and starting afresh would overwrite "
                f"{self.run.model}. To train that further, pass it as --model, with another --output."
            )
        unloadable: dict[int, CheckpointError] = {}
        for step, path in found:
            try:
                self.done = self._load(path)
            except CheckpointError as error:
                unloadable[step] = error
            else:
                break
        is_first_save = len(found) == 1 and not has_any and not has_model  # Perhaps cut short.
        if unloadable and not self.done and not is_first_save:
            raise CheckpointError(
                f"No checkpoint of {self.run.folder} loads, and all are left as they are. "
                f"{next(iter(unloadable.values()))} To start afresh, choose another --output."
            )
        if self.done > self.settings.steps:
            raise UsageError(
                f"{self.run.folder} is already at step {self.done}. Raise --steps to go on."
            )
        with self.mesh.control.together("resuming"):
            for step, reason in unloadable.items() if self.is_first else ():
                self.display.say(f"Skipping the checkpoint of step {step}. {reason}")
                self.display.say(f"It is kept as {self.run.set_aside(step)}.")
            if self.is_first:
                self.run.rewind_metrics(self.done)
        if self.done:
            self.display.say(f"Resuming after step {self.done}.")

    def _load(self, path: str) -> int:
        extra = load(path, self.model, self.optimizer)
        is_a_runs = isinstance(extra, dict) and "step" in extra
        if not is_a_runs or extra.get("run", self.signature) != self.signature:
            raise CheckpointError(f"{path} was saved by another run.")
        return int(extra["step"])

    def _held_out_loss(self) -> float | None:
        self.model.eval()
        losses = [float(self.step.evaluate(batch)) for batch in self.data.held_out(self.data_rank)]
        self.model.train()
        return _finite(sum(losses) / len(losses))

    def _advance(self) -> dict[str, Any]:
        settings, number, began = self.settings, self.done + 1, time.perf_counter()
        rate = settings.learning_rate(number, self.pretrained)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        is_recorded = number == _RECORDED_STEP and self.step.is_captured
        loss = float(
            (self.step.record if is_recorded else self.step)(
                self.data.for_step(number, self.data_rank)
            )
        )
        # Both numbers are global, so all ranks skip together.
        norm = float(clip_grad_norm_(self.model, settings.clip or math.inf))
        self.skipped = 0 if math.isfinite(loss + norm) else self.skipped + 1
        if not self.skipped:
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.done, seconds = number, time.perf_counter() - began
        if is_recorded and self.is_first:
            self.step.plan.to_html(self.run.folder / "plan.html")
        return {
            "step": number,
            "loss": _finite(loss),
            "gradient_norm": _finite(norm),
            "learning_rate": rate,
            "skipped": bool(self.skipped),
            "tokens_per_second": round(settings.global_batch * settings.seq_len / seconds, 1),
            "peak_memory_bytes": self.mesh.hardware.high_water_bytes(),
        }

    def _save(self, wait: bool) -> None:
        finish_saves()
        self._prune()
        if self.is_first:
            self.run.note_save(self.done)
        save(
            self.run.checkpoint(self.done),
            self.model,
            self.optimizer,
            {"step": self.done, "run": self.signature},
            asynchronous=not wait,
        )
        if wait:
            self._prune()

    def _prune(self) -> None:
        if not self.is_first:
            return
        self.run.note_saves_finished()
        if saved := [step for step, _ in self.run.checkpoints() if step <= self.done]:
            self.run.prune(saved[0], self.settings.keep)

    def _on_signal(self, *_: object) -> None:
        self.stopping = True

    def train(self) -> None:
        settings = self.settings
        self._resume()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        opening = {}
        if not self.done and (loss := self._held_out_loss()) is not None:
            opening["initial_held_out_loss"] = loss
            self.display.say(f"Held-out loss before training: {loss:.4f}")
        with self.display.bar:
            while self.done < settings.steps:
                row, opening = {**self._advance(), **opening}, {}
                is_last = self.done == settings.steps
                is_stopped = not is_last and self.mesh.control.fold(
                    "checking for a signal", self.stopping, operator.or_
                )
                is_saved = is_last or is_stopped or not self.done % settings.save_every
                if is_last or not self.done % settings.eval_every:
                    row["held_out_loss"] = self._held_out_loss()
                if self.is_first:
                    self.run.log(row, durably=is_saved)
                    self.display.show(row)
                if self.skipped >= min(_MOST_SKIPPED_IN_A_ROW, settings.steps):
                    finish_saves()
                    raise ShardweaveError(
                        f"The loss or its gradient was not finite in {self.skipped} steps in a row, up "
                        f"to step {self.done}. Lower --lr, or check the model's weights."
                    )
                if is_saved:
                    self._save(wait=is_last or is_stopped)
                if is_stopped:
                    self.display.say(
                        f"Stopped and saved after step {self.done}. Run the same command to resume."
                    )
                    return
        self._write_model()

    def _write_model(self) -> None:
        state = full_state_dict(self.model, rank0_only=True) if self.settings.lora_rank else None
        if not self.is_first:
            return
        draft = self.run.folder / ".model.draft"
        shutil.rmtree(draft, ignore_errors=True)
        if state:
            self.model.save_pretrained(draft, state_dict=state, save_embedding_layers=False)
        else:
            export(self.run.checkpoint(self.done), draft, _EXPORT_FILE_BYTES)
        shutil.copytree(self.run.tokenizer, draft, dirs_exist_ok=True)
        weights = language.folder(self.settings.model)
        if weights and not state and (generation := weights / "generation_config.json").exists():
            shutil.copyfile(generation, draft / generation.name)
        shutil.rmtree(self.run.model, ignore_errors=True)
        draft.replace(self.run.model)
        self.display.say(f"Wrote {self.run.model}.")
        if self.settings.model is None:
            self.display.say(f"\nA sample:\n{language.sample(self.run.model, 'The')}")
