"""Starts local ranks under torch's elastic agent, with every socket on loopback."""

import contextlib
import json
import logging
import os
import signal
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.elastic.agent.server import RunResult, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from shardweave.cli.preparation import prepare
from shardweave.cli.settings import Settings
from shardweave.errors import UsageError

_LOOPBACK = "127.0.0.1"


class _Stopped(Exception):
    """Ends the agent, which would otherwise restart ranks that a signal has stopped."""


class _Rendezvous(RendezvousHandler):
    """A one-host rendezvous whose store is on loopback. torch's own listen on every interface.

    The agent calls `next_rendezvous` before each start of the ranks, and each gets its own keys.
    """

    def __init__(self, folder: Path) -> None:
        listener = socket.create_server((_LOOPBACK, 0))
        self._port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            _LOOPBACK,
            self._port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self._folder, self._rounds = folder, 0
        self.signal = 0  # The signal that asked the run to stop, if any has.

    def take_first_failure(self) -> str:
        """The error that best explains why the ranks ended, or "". All are then deleted."""
        files = sorted(self._folder.glob("failure-*.txt"))
        text = files[0].read_text("utf-8").rstrip() if files else ""
        for file in files:
            file.unlink()
        return text

    def next_rendezvous(self) -> RendezvousInfo:
        if self.signal:
            raise _Stopped
        if self._rounds:
            reason = self.take_first_failure() or "A rank died."
            print(f"{reason}\nRestarting the ranks.", file=sys.stderr)
        self._rounds += 1
        store = dist.PrefixStore(f"agent/{self._rounds}", self._store)
        return RendezvousInfo(store, 0, 1, RendezvousStoreInfo(_LOOPBACK, self._port))

    @property
    def use_agent_store(self) -> bool:
        return True

    def get_backend(self) -> str:
        return "loopback"

    def get_run_id(self) -> str:
        return "shardweave"

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        return None

    def shutdown(self) -> bool:
        return True


def _rank_count(settings: Settings) -> int:
    """--ranks; else one for each GPU; else as many as the layout needs, and at least 2."""
    gpus = 0 if settings.device == "cpu" else torch.cuda.device_count()
    ranks = settings.ranks or gpus or max(settings.fewest_ranks, 2)
    if (gpus or settings.device == "cuda") and ranks > gpus:
        raise UsageError(
            f"{ranks} ranks need {ranks} GPUs, and there are {gpus}. Lower --ranks, or pass --device cpu."
        )
    return ranks


def _set_environment(ranks: int) -> None:
    """For the ranks, which inherit it."""
    interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")


def _forward_signals(agent: LocalElasticAgent, rendezvous: _Rendezvous) -> None:
    """From now on, the first signal asks the ranks to save and stop, and a second kills them."""

    def forward(number: int, _: object) -> None:
        sent = signal.SIGKILL if rendezvous.signal else signal.SIGTERM
        rendezvous.signal = number
        workers = [worker.id for worker in agent.get_worker_group().workers if worker.id]
        for worker in workers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker, sent)
        if not workers:  # Any that are just starting end when they see this process gone.
            os._exit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, forward)


def _explain_failure(result: RunResult, rendezvous: _Rendezvous) -> str:
    """The first rank that a signal killed, if any was, and the first error, if any was raised."""
    lines = []
    for rank, failure in result.failures.items():
        if failure.exitcode < 0:
            lines.append(f"Rank {rank} was killed by {failure.signal_name()}.")
            break
    if error := rendezvous.take_first_failure():
        lines.append(error)
    return "\n".join(lines)


def launch(settings: Settings) -> int:
    """Train, and return the exit status."""
    ranks = _rank_count(settings)
    _set_environment(ranks)
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    with prepare(settings, ranks), tempfile.TemporaryDirectory() as folder:
        Path(folder, "settings.json").write_text(json.dumps(vars(settings)))
        rendezvous = _Rendezvous(Path(folder))
        spec = WorkerSpec(
            role="trainer",
            local_world_size=ranks,
            rdzv_handler=rendezvous,
            entrypoint=sys.executable,
            args=("-P", "-u", "-m", "shardweave.cli.worker", folder, str(os.getpid())),
            max_restarts=settings.max_restarts,
            local_addr=_LOOPBACK,
        )
        agent = LocalElasticAgent(spec, DefaultLogsSpecs(log_dir=folder))
        _forward_signals(agent, rendezvous)
        # On the main thread the agent would handle signals, and kill a rank that saves slowly.
        with ThreadPoolExecutor(1) as thread, contextlib.suppress(_Stopped):
            result = thread.submit(agent.run).result()
            if result.is_failed() and not rendezvous.signal:
                print(_explain_failure(result, rendezvous), file=sys.stderr)
                return 1
        return 128 + rendezvous.signal if rendezvous.signal else 0
