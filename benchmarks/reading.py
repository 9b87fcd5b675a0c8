"""The memory and the cores that `shardweave train` uses while it reads and tokenises its data."""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import harness
import psutil
from transformers import AutoTokenizer

from shardweave.cli.data import templates, tokenising
from shardweave.cli.data.datasets import Dataset
from shardweave.cli.data.sources import Source
from shardweave.report.units import size, table

MB = 10**6


def texts(total, each):
    words = itertools.cycle("".join(topics.values()))
    return ("".join(itertools.islice(words, each)) for _ in range(total // each))


def json_lines(path, total, each):
    with path.open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts(total, each))


def chat_array(path, total, each):
    """All on one line."""
    rows = [
        {"prompt": text[: each // 2], "completion": text[each // 2 :]}
        for text in texts(total, each)
    ]
    path.write_text(json.dumps(rows))


FILES = {
    "20 MB in documents of 2 kB": (json_lines, 20 * MB, 2000),
    "20 MB in documents of 200 kB": (json_lines, 20 * MB, 200_000),
    "100 MB in documents of 200 kB": (json_lines, 100 * MB, 200_000),
    "20 MB in one document": (json_lines, 20 * MB, 20 * MB),
    "20 MB in one array of conversations": (chat_array, 20 * MB, 1000),
    "100 MB in one array of conversations": (chat_array, 100 * MB, 1000),
}


def read(path, tokenizer):
    dataset = Dataset(Source(str(path)))
    dataset.fingerprint(lambda _: None)
    tokenising.tokenise(dataset, tokenizer, 1024, path.with_suffix(".bin"), lambda _: None)


def proportional_bytes():
    """Of this process and all below it. A page that they share counts once."""
    total, own = 0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def children_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(function, *arguments):
    """The growth of memory, the seconds, and the cores that were busy, in a process of its own."""
    before, spent, began = proportional_bytes(), children_seconds(), time.perf_counter()
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    peak = before
    while process.is_alive():
        peak = max(peak, proportional_bytes())
        process.join(0.2)
    if process.exitcode:
        raise SystemExit(f"{function.__name__} failed.")
    seconds = time.perf_counter() - began
    return peak - before, seconds, (children_seconds() - spent) / seconds


if __name__ == "__main__":
    report = harness.Report(argparse.ArgumentParser(description=__doc__))
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    tokenizer.chat_template = templates.PLAIN
    results = {}
    for name, (write, *sizes) in FILES.items():
        with tempfile.TemporaryDirectory() as folder:
            measure(write, Path(folder, "data.json"), *sizes)
            results[name] = measure(read, Path(folder, "data.json"), tokenizer)
    rows = [
        (name, size(g), f"{s:.1f} s", f"{cores:.2f}") for name, (g, s, cores) in results.items()
    ]
    print(table(("file", "growth", "time", "cores"), rows))
    available = len(os.sched_getaffinity(0))
    for name, (growth, _, cores) in results.items():
        report.at_most(f"{name}: growth in MiB", growth / 2**20, 150 + 25 * available)
        if name.startswith("100 MB"):
            report.at_least(f"{name}: share of the cores", cores / available, 0.8)
    report.finish()
