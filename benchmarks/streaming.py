"""A rank's peak memory while a mixture of experts streams in, and that of exporting it again."""

import argparse
import tempfile
import time
from pathlib import Path

import harness
import torch
from safetensors import safe_open
from transformers import AutoConfig, MixtralConfig, MixtralForCausalLM, logging

import shardweave as sw
from shardweave.checkpoint.exporting import export

RANKS = 4
FILE_BYTES = 200 * 10**6
MIB = 2**20
SHAPES = {
    "small": {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1},
    "large": {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 4},
}

logging.disable_progress_bar()


def write_models(folder):
    """In bf16 and with a tensor for each expert, as on the hub."""
    for name, shape in SHAPES.items():
        config = MixtralConfig(vocab_size=8192, num_local_experts=16, **shape)
        model = MixtralForCausalLM(config).bfloat16()
        model.save_pretrained(f"{folder}/{name}", max_shard_size=FILE_BYTES)


def measured(work):
    """What `work` returns, its seconds, and how far it raises resident memory, mapped files included."""
    Path("/proc/self/clear_refs").write_text("5")  # Sets the peak to the present.
    before, began = harness.peak_resident_bytes(), time.perf_counter()
    result = work()
    return result, time.perf_counter() - began, harness.peak_resident_bytes() - before


def stream(folder):
    mesh = sw.init(device="cpu")

    def load(name):
        with torch.device("meta"):
            model = MixtralForCausalLM(AutoConfig.from_pretrained(f"{folder}/{name}"))
        return sw.shard(model, mesh, weights=f"{folder}/{name}")

    sw.save(f"{folder}/small-saved", load("small"))  # So that imports are not counted.
    model, seconds, growth = measured(lambda: load("large"))
    sw.save(f"{folder}/large-saved", model)
    return {
        "growth": growth,
        "seconds": seconds,
        "shards": sum(parameter.to_local().nbytes for parameter in model.parameters()),
        "largest": max(parameter.nbytes for parameter in model.parameters()),
    }


def load_whole(folder):
    """The peer: transformers loads the whole model on every rank, which is then sharded."""
    mesh = sw.init(device="cpu")

    def load(name):
        model = MixtralForCausalLM.from_pretrained(f"{folder}/{name}", dtype=torch.float32)
        return sw.shard(model, mesh)

    load("small")
    _, seconds, growth = measured(lambda: load("large"))
    return {"growth": growth, "seconds": seconds}


def export_again(folder):
    sw.init(device="cpu")

    def write(name):
        export(Path(folder, f"{name}-saved"), Path(folder, f"{name}-exported"), FILE_BYTES)

    write("small")
    _, seconds, growth = measured(lambda: write("large"))
    return {"growth": growth, "seconds": seconds}


def require_equal_tensors(original, exported):
    def files_by_key(folder):
        files = [safe_open(file, "pt") for file in folder.glob("*.safetensors")]
        return {key: file for file in files for key in file.keys()}  # noqa: SIM118

    expected, found = files_by_key(original), files_by_key(exported)
    if expected.keys() != found.keys():
        raise SystemExit("The export has other names than the original.")
    for key, file in expected.items():
        if not torch.equal(file.get_tensor(key).float(), found[key].get_tensor(key)):
            raise SystemExit(f"{key} has changed on its way in and out.")


if __name__ == "__main__":
    report = harness.Report(argparse.ArgumentParser(description=__doc__))
    with tempfile.TemporaryDirectory() as folder:
        write_models(folder)
        ranks = harness.launch(stream, ranks=RANKS, folder=folder)
        peers = harness.launch(load_whole, ranks=RANKS, folder=folder)
        (exported,) = harness.launch(export_again, ranks=1, folder=folder)
        require_equal_tensors(Path(folder, "large"), Path(folder, "large-exported"))
    worst, peer = (max(results, key=lambda each: each["growth"]) for results in (ranks, peers))
    shards, largest = worst["shards"], worst["largest"]
    print(f"Shards {shards / MIB:.0f} MiB, largest converted tensor {largest / MIB:.0f} MiB")
    for name, each in (("weights=", worst), ("from_pretrained", peer), ("export", exported)):
        print(f"{name}: {each['growth'] / MIB:.0f} MiB in {each['seconds']:.1f} s")
    growth = worst["growth"]
    report.at_most("growth over shards plus one converted tensor", growth / (shards + largest), 1)
    report.at_most(
        "export's growth over one file plus two converted tensors",
        exported["growth"] / (FILE_BYTES + 2 * largest),
        1.1,
    )
    report.finish()
