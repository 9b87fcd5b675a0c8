"""Trains tiny configurations of many architectures on a few ranks, and compares with one process.

The targets: every case is captured and exact in every layout, and in nine of ten dense transformers
each of two tensor ranks does at most 0.6 of the matrix arithmetic.
"""

import argparse
import contextlib
import fnmatch
import gc
import importlib
import math
import multiprocessing
import os
import sys
import sysconfig
import tempfile
import time
import warnings
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import torch
from architectures import CASES, DENSE_TRANSFORMERS
from architectures.comparison import LAYOUTS, Outcome, Verdict, judge, worst
from harness import free_port

from shardweave.errors import suggest
from shardweave.report.units import table

MOST_SHARE, LEAST_WITHIN = 0.6, 0.9
GRACE = 10  # Seconds that a rank has to answer once another has failed.
# Ranks are forked from a process that has imported these, so that a restart is cheap.
PRELOADED = ["shardweave.api", "torch._dynamo", "torch._inductor.compile_fx"]
PRELOADED_FOR = {
    "transformers": "transformers.modeling_utils",
    "timm": "timm",
    "torch": "torch",
    "diffusers": "diffusers.models.modeling_utils",
}
# After anything else a rank may be part-way through a collective.
FINISHED = (Verdict.EXACT, Verdict.EAGER_MODULES, Verdict.EAGER)


def serve(rank, size, port, pipe, options):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_PORT=port)
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if options.strict:
        sys.path.append(str(Path(__file__).parents[1] / "tests"))
        importlib.import_module("strict").use("strict")
    gc.freeze()  # Or else the collector walks all of torch again and again while tracing.
    if not options.tracebacks:
        warnings.simplefilter("ignore")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    while True:
        name, layout = pipe.recv()
        pipe.send(judge(CASES[name], layout))


class Ranks:
    """Processes that run one case after another, and are replaced after a failure."""

    def __init__(self, size, libraries, options):
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(PRELOADED + [PRELOADED_FOR[n] for n in libraries])
        self._size, self._options = size, options
        self._processes = {}  # By the pipe that leads to each.

    def run(self, name, layout):
        if not self._processes:
            self._start()
        for pipe in self._processes:
            with contextlib.suppress(ConnectionError):  # Reading the answer reports it.
                pipe.send((name, layout))
        outcome = worst(self._answers())
        if outcome.verdict not in FINISHED:
            self.close()
        return outcome

    def close(self):
        while self._processes:
            pipe, process = self._processes.popitem()
            process.kill()
            process.join()
            pipe.close()

    def _start(self):
        port = free_port()
        for rank in range(self._size):
            ours, theirs = self._context.Pipe()
            process = self._context.Process(
                target=serve, args=(rank, self._size, port, theirs, self._options)
            )
            process.start()
            theirs.close()
            self._processes[ours] = process

    def _answers(self):
        """In order of arrival, so that a cause comes before what it did to the other rank."""
        answers, waiting = [], list(self._processes)
        deadline = time.monotonic() + self._options.timeout
        while waiting and (ready := wait(waiting, max(0, deadline - time.monotonic()))):
            waiting.remove(ready[0])
            answers.append(self._answer(ready[0]))
            if answers[-1].verdict not in FINISHED:
                deadline = min(deadline, time.monotonic() + GRACE)
        if waiting:
            before = "".join(f" The other: {each.verdict.value} {each.reason}" for each in answers)
            details = "".join(each.traceback for each in answers)
            answers.append(Outcome(Verdict.CRASHED, f"A rank hung.{before}", details))
        return answers

    def _answer(self, pipe):
        try:
            return pipe.recv()
        except (EOFError, ConnectionError):
            process = self._processes[pipe]
            process.join(GRACE)
            return Outcome(Verdict.CRASHED, f"A rank died with exit code {process.exitcode}.")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="case", help="name or glob")
    parser.add_argument("--layout", choices=LAYOUTS, action="append", help="run only these")
    parser.add_argument("--strict", action="store_true", help="on the tests' strict backend")
    parser.add_argument("--tracebacks", action="store_true", help="also shows the ranks' warnings")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for a case in a layout")
    parser.add_argument("--list", action="store_true", help="name the cases, and run none")
    options = parser.parse_args()
    chosen = set()
    for pattern in options.patterns:
        if not (matches := fnmatch.filter(CASES, pattern)):
            parser.error(f"No case matches {pattern!r}. {suggest(pattern, CASES)}")
        chosen.update(matches)
    options.names = [name for name in CASES if name in chosen]
    options.layouts = options.layout or list(LAYOUTS)
    return options


def show_case(name, outcomes, seconds, tracebacks):
    verdicts = "  ".join(
        f"{layout}: {each.verdict.value:18}" + (f" {each.share:.2f}" if each.share else "")
        for layout, each in outcomes.items()
    )
    reasons = dict.fromkeys(each.reason for each in outcomes.values() if each.reason)
    line = f"{name:30} {seconds:4.0f} s  {verdicts}  {' | '.join(reasons)}"
    print(line.replace(sysconfig.get_path("purelib") + os.sep, "").rstrip(), flush=True)
    for layout, outcome in outcomes.items():
        if tracebacks and outcome.traceback:
            print(f"\n{name}, {layout}:\n{outcome.traceback}\n", flush=True)


def show_counts(verdicts):
    """`verdicts` has the worst of each case's layouts, by name."""
    libraries = list(dict.fromkeys(CASES[name].library for name in verdicts))
    counts = Counter((CASES[name].library, verdict) for name, verdict in verdicts.items())
    rows = []
    for verdict in Verdict:
        by_library = [counts[library, verdict] for library in libraries]
        rows.append((verdict.value, *by_library, sum(by_library)))
    print(f"\n{table(('cases, by their worst layout', *libraries, 'all'), rows)}")


def sweep(options):
    """Runs the chosen cases, and gives each one's outcomes by layout."""
    libraries = sorted({CASES[name].library for name in options.names})
    results = {}
    sizes = {layout: math.prod(LAYOUTS[layout].values()) for layout in options.layouts}
    with contextlib.ExitStack() as stack:
        ranks = {size: Ranks(size, libraries, options) for size in set(sizes.values())}
        for each in ranks.values():
            stack.callback(each.close)
        for name in options.names:
            case, start = CASES[name], time.monotonic()
            if case.is_installed:
                outcomes = {layout: ranks[size].run(name, layout) for layout, size in sizes.items()}
            else:
                skipped = Outcome(Verdict.SKIPPED, f"{case.library} is not installed")
                outcomes = dict.fromkeys(options.layouts, skipped)
            show_case(name, outcomes, time.monotonic() - start, options.tracebacks)
            results[name] = outcomes
    return results


def show_shares(results):
    """Whether enough dense transformers are split well on two tensor ranks, if any have run."""
    shares = {
        name: outcomes["tensor-2"].share
        for name, outcomes in results.items()
        if name in DENSE_TRANSFORMERS and "tensor-2" in outcomes and CASES[name].is_installed
    }
    if not shares:
        return True
    others = [name for name, share in shares.items() if not 0 < share <= MOST_SHARE]
    is_met = len(others) <= (1 - LEAST_WITHIN) * len(shares)
    print(
        f"\nIn {len(shares) - len(others)} of {len(shares)} dense transformers, each of two tensor "
        f"ranks does at most {MOST_SHARE} of the matrix arithmetic. The target is nine in ten: "
        f"{'met' if is_met else 'MISSED'}. The others: {', '.join(others) or 'none'}."
    )
    return is_met


def main():
    options = parse_arguments()
    if options.list:
        print(*options.names, sep="\n")
        return 0
    start = time.monotonic()
    # Costs that were measured on another day would make the plans differ from a new user's.
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(SHARDWEAVE_CACHE=cache, HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
        results = sweep(options)
    verdicts = {name: worst(outcomes.values()).verdict for name, outcomes in results.items()}
    show_counts(verdicts)
    is_split_well = show_shares(results)
    met = sum(verdict.meets_target for verdict in verdicts.values())
    is_met = met == len(verdicts)
    print(
        f"\n{met} of {len(verdicts)} captured and exact, in {time.monotonic() - start:.0f} s. "
        f"The target is all: {'met' if is_met else 'MISSED'}."
    )
    return 0 if is_met and is_split_well else 1


if __name__ == "__main__":
    sys.exit(main())
