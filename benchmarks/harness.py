"""Starts ranks on either link, and times candidates against each other in one run."""

import argparse
import contextlib
import importlib
import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from shardweave.report.units import table

LINKS = ("loopback", "1gbit")
GIGABIT = 125e6  # Bytes per second.


class NoLink(Exception):
    pass


def _ip(command):
    subprocess.run(command.split(), check=True, capture_output=True)


@contextlib.contextmanager
def hosts(link, ranks=2):
    """For each rank, a command prefix and an environment. A shaped link joins two namespaces."""
    if link == "loopback":
        yield [([], {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"})] * ranks
        return
    names = [f"sw{os.getpid()}{side}" for side in "ab"]
    try:
        try:
            for name in names:
                _ip(f"ip netns add {name}")
            _ip(
                f"ip link add {names[0]} netns {names[0]} type veth peer name {names[1]} netns {names[1]}"
            )
            for host, name in enumerate(names, start=1):
                _ip(f"ip -n {name} addr add 10.77.0.{host}/24 dev {name}")
                _ip(f"ip -n {name} link set lo up")
                _ip(f"ip -n {name} link set {name} name wire up")
                _ip(f"tc -n {name} qdisc add dev wire root tbf rate 1gbit burst 256kb latency 50ms")
        except (OSError, subprocess.CalledProcessError) as error:
            raise NoLink("it needs root, network namespaces and iproute2") from error
        environment = {"MASTER_ADDR": "10.77.0.1", "GLOO_SOCKET_IFNAME": "wire"}
        yield [(["ip", "netns", "exec", name], environment) for name in names]
    finally:
        for name in names:
            with contextlib.suppress(OSError, subprocess.CalledProcessError):
                _ip(f"ip netns delete {name}")


def smol_folder():
    """Fetched only once, since a rank in a namespace cannot reach the hub."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    files = {"repo_id": "HuggingFaceTB/SmolLM2-135M", "allow_patterns": ["*.json", "*.safetensors"]}
    with contextlib.suppress(LocalEntryNotFoundError):
        folder = snapshot_download(**files, local_files_only=True)
        if Path(folder, "model.safetensors").exists():
            return folder
    return snapshot_download(**files)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def launch(function, link="loopback", ranks=2, environment=None, **arguments):
    """Run `function(**arguments)` on new ranks, one thread each, and return their results."""
    module = Path(sys.modules[function.__module__].__file__).stem
    job = json.dumps([module, function.__name__, arguments])
    common = {
        **os.environ,
        "MASTER_PORT": free_port(),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "OMP_NUM_THREADS": "1",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "BENCHMARK_STARTED": str(time.time()),
        **(environment or {}),
    }
    with hosts(link, ranks) as places, tempfile.TemporaryDirectory() as folder:
        processes = [
            subprocess.Popen(
                [*prefix, sys.executable, __file__, job, f"{folder}/{rank}"],
                env={**common, **own, "RANK": str(rank), "LOCAL_RANK": str(rank)},
            )
            for rank, (prefix, own) in enumerate(places)
        ]
        try:
            while None in (codes := [process.poll() for process in processes]) and not any(codes):
                time.sleep(0.2)
            if any(codes):
                raise SystemExit(f"{module}.{function.__name__} failed on a rank.")
        finally:
            for process in processes:
                process.kill()
                process.wait()
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in range(ranks)]


def interleave(steps, rounds, warmup=2, alternate=False):
    """On a rank: run each step in turn, round after round. Gives median seconds and all losses.

    With `alternate`, every other round goes in reverse.
    """
    import torch
    import torch.distributed as dist

    seconds, losses = {name: [] for name in steps}, {name: [] for name in steps}
    # An audit precedes steps 1, 2, 4, 8 and so on. They are not steady, and count for no candidate.
    steady = (number for number in itertools.count(warmup) if (number + 1).bit_count() > 1)
    timed = list(itertools.islice(steady, rounds))
    for number in range(timed[-1] + 1):
        order = reversed if alternate and number % 2 else iter
        for name, step in order(steps.items()):
            dist.barrier()
            start = time.perf_counter()
            loss = step(number)
            figures = torch.tensor([time.perf_counter() - start, float(loss)], dtype=torch.float64)
            everyone = [torch.empty_like(figures) for _ in range(dist.get_world_size())]
            dist.all_gather(everyone, figures)
            times, values = torch.stack(everyone).unbind(1)
            seconds[name].append(float(times.max()))
            losses[name].append(float(values.nanmean()))
    return {
        name: {
            "seconds": statistics.median(seconds[name][n] for n in timed),
            "rounds": [seconds[name][n] for n in timed],
            "losses": losses[name],
        }
        for name in steps
    }


def require_equal_losses(results):
    (first, expected), *others = ((name, each["losses"]) for name, each in results.items())
    for name, losses in others:
        if not all(abs(a - b) <= 1e-4 * abs(b) for a, b in zip(losses, expected)):
            raise SystemExit(f"Losses differ: {name} {losses}, {first} {expected}")


def peak_resident_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def seconds_since_launch():
    return time.time() - float(os.environ["BENCHMARK_STARTED"])


class Report:
    """Collects figures beside their targets."""

    def __init__(self, description, parts=()):
        """In place of a description, a script with flags of its own gives its parser."""
        parser = description
        if isinstance(description, str):
            parser = argparse.ArgumentParser(description=description)
            workloads = ["small", "smol"]
            parser.add_argument("--workload", nargs="+", default=workloads, choices=workloads)
            parser.add_argument("--link", nargs="+", default=LINKS, choices=LINKS)
        if parts:
            parser.add_argument("--part", nargs="+", default=parts, choices=parts)
        self.options = parser.parse_args()
        self.rows = []
        # Costs that were measured on another day, or under load, would mislead the planner.
        self._cache = tempfile.TemporaryDirectory()
        os.environ["SHARDWEAVE_CACHE"] = self._cache.name

    def links(self):
        for link in self.options.link:
            try:
                with hosts(link):
                    pass
            except NoLink as error:
                print(f"Leaving out the {link} link: {error}.")
            else:
                yield link

    def cases(self):
        if "smol" in self.options.workload:
            smol_folder()
        return [(workload, link) for link in self.links() for workload in self.options.workload]

    def show(self, title, results):
        rows = [(name, f"{each['seconds'] * 1e3:,.0f} ms") for name, each in results.items()]
        print(f"\n{table((title, 'step'), rows)}", flush=True)

    def at_least(self, name, value, target):
        self._add(name, value, f"≥ {target}", value >= target)

    def at_most(self, name, value, target):
        self._add(name, value, f"≤ {target}", value <= target)

    def _add(self, name, value, target, met):
        self.rows.append((name, f"{value:.3g}", target, "met" if met else "MISSED"))
        print(*self.rows[-1], sep="  ", flush=True)

    def finish(self, judged=True):
        print(f"\n{table(('figure', 'measured', 'target', ''), self.rows)}")
        sys.exit(judged and any(row[-1] == "MISSED" for row in self.rows))


if __name__ == "__main__":
    module, name, arguments = json.loads(sys.argv[1])
    result = getattr(importlib.import_module(module), name)(**arguments)
    Path(sys.argv[2]).write_text(json.dumps(result))
    sys.modules["torch.distributed"].barrier()
    os._exit(0)
