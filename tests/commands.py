"""Running the command and the examples as a user would."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from ranks import environment_of, free_port

EXAMPLES = Path(__file__).parents[1] / "examples"
SHARDWEAVE = [sys.executable, "-m", "shardweave"]


def environment():
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PATH": path}


def execute(*words, status=0, with_stderr=True):
    done = subprocess.run(
        list(map(str, words)), env=environment(), capture_output=True, text=True, timeout=500
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr if with_stderr else done.stdout


def execute_ranks(size, *words, changes=lambda rank: {}):
    """Each rank's exit status and output. `changes` sets its variables, or with None unsets them."""
    port = free_port()
    with contextlib.ExitStack() as stack:
        started = []
        for rank in range(size):
            told = environment() | {"LOCAL_RANK": str(rank)} | environment_of(rank, size, port)
            told = {
                key: value for key, value in (told | changes(rank)).items() if value is not None
            }
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            process = subprocess.Popen(list(map(str, words)), env=told, stdout=log, stderr=log)
            stack.callback(process.kill)
            started.append((process, log))
        outcomes = []
        for process, log in started:
            status = process.wait(200)
            log.seek(0)
            outcomes.append((status, log.read()))
        return outcomes


def example_learns(name, *arguments, ranks=2):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, *address]
    runner = [sys.executable, *torchrun] if ranks else [sys.executable]
    losses = list(
        map(
            float,
            re.findall(
                r"(?:loss |'loss': ')(\d+\.\d+)", execute(*runner, EXAMPLES / name, *arguments)
            ),
        )
    )
    return len(losses) >= 5 and losses[-1] < 0.9 * losses[0]


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
