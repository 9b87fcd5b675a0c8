"""One Trainer script on SmolLM2-135M, with transformers' Trainer (DDP) and with shardweave's."""

import argparse
import statistics
import tempfile
import time

import harness
import torch
import transformers
import workloads

from shardweave.devices.allocator import LARGEST_KEPT
from shardweave.integrations.transformers import Trainer
from shardweave.report.units import size, table

STEPS = 9
TIMED = (3, 5, 6, 7, 9)  # An audit precedes steps 1, 2, 4 and 8, so those count for no candidate.
ROWS, LENGTH = workloads.TOKENS["smol"]
# What `init` tells glibc. The stock Trainer runs with it and without, and gets the better of both.
KEEP_PAGES = {"MALLOC_MMAP_THRESHOLD_": str(LARGEST_KEPT), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
CANDIDATES = {
    "stock": {},
    "stock, pages kept": {"environment": KEEP_PAGES},
    "stock, compiled, pages kept": {"environment": KEEP_PAGES, "compiles_blocks": True},
    "shardweave": {"shardweave": {}},
    "shardweave, within a budget": {"shardweave": {"memory_budget": "1.7GiB"}},
}


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, *_, **__):
        self.ends.append(time.perf_counter())


def train(shardweave=None, compiles_blocks=False):
    model = workloads.build("smol")
    ids = workloads.batches(model, (2 * ROWS * STEPS, LENGTH), data_rank=0)(0)
    if compiles_blocks:
        torch._dynamo.config.optimize_ddp = False  # The blocks are compiled apart already.
        for block in model.model.layers:
            block.compile()
    cls, own = (
        (Trainer, {"shardweave": shardweave})
        if shardweave is not None
        else (transformers.Trainer, {})
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            per_device_train_batch_size=ROWS,
            max_steps=STEPS,
            learning_rate=1e-5,
            logging_steps=1,
            save_strategy="no",
            ddp_find_unused_parameters=False,
            disable_tqdm=True,
        )
        clock, data = Clock(), [{"input_ids": row, "labels": row} for row in ids]
        trainer = cls(model, arguments, train_dataset=data, callbacks=[clock], **own)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return {
        "steps": [clock.ends[step - 1] - clock.ends[step - 2] for step in TIMED],
        "bytes": harness.peak_resident_bytes(),
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
    }


def measured(link, options):
    """Peak memory needs processes for each candidate. The slower and the larger rank count."""
    ranks = harness.launch(train, link, **options)
    return {
        "seconds": statistics.median(map(max, zip(*(each["steps"] for each in ranks)))),
        "bytes": max(each["bytes"] for each in ranks),
        "losses": ranks[0]["losses"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--link", nargs="+", default=["1gbit"], choices=harness.LINKS)
    report = harness.Report(parser)
    harness.smol_folder()
    for link in report.links():
        results = {name: measured(link, options) for name, options in CANDIDATES.items()}
        rows = [(name, f"{r['seconds']:.2f} s", size(r["bytes"])) for name, r in results.items()]
        print(table((f"smol, {link}", "step", "peak resident"), rows))
        harness.require_equal_losses(results)
        stock = [each for name, each in results.items() if name.startswith("stock")]
        fastest, least = (min(each[key] for each in stock) for key in ("seconds", "bytes"))
        ours = results["shardweave"]
        report.at_least(f"smol, {link}: throughput over DDP", fastest / ours["seconds"], 1)
        report.at_most(f"smol, {link}: peak memory over DDP", ours["bytes"] / least, 0.7)
    report.finish()
