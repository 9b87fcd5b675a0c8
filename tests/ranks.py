"""Runs test bodies on real ranks, which stay alive between tests."""

import functools
import importlib
import multiprocessing
import os
import socket
import time
import traceback
import warnings
from multiprocessing.connection import wait

import strict
import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["preload"])
_pools = {}
backend = "gloo"  # Or "strict" or "nccl". A fixture sets it, and each job carries it to the ranks.


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank():
    return int(os.environ["RANK"])


def environment_of(index, size, port):
    """What a launcher would tell a rank."""
    told = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(size),
        "RANK": str(index),
        "GLOO_SOCKET_IFNAME": "lo",
        "SHARDWEAVE_CACHE": os.environ["SHARDWEAVE_CACHE"],
    }
    if backend == "nccl":
        gpus = torch.cuda.device_count()
        told |= {"LOCAL_RANK": str(index % gpus), "NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "WARN"}
        if size > gpus:  # NCCL lets ranks share a GPU only if it takes them for different hosts.
            told |= {"NCCL_HOSTID": f"rank{index}", "NCCL_NET": "Socket", "NCCL_MAX_CTAS": "2"}
            told |= {"NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_MNNVL_ENABLE": "0"}
    return told


def _leave_audits_to_the_first_rank():
    """Ranks trace the same Python, and here they share two cores. A finding still reaches all."""
    graph_cache = importlib.import_module("shardweave.capture.graph_cache")
    graph_cache.GraphCache._passes_audit = lambda *_: True


def _poll_on_one_thread():
    """Each of torch's gloo groups has a thread that wakes a hundred times a second, even when idle.

    Ranks that stay alive gather hundreds of them, so theirs use the library's one instead.
    """
    create = dist.ProcessGroupGloo.__init__
    shared_devices = importlib.import_module("shardweave._torch")._gloo_devices

    def create_on_shared_device(group, store, index, size, options=None, timeout=None, **rest):
        assert not any(rest.values()), rest
        if options is None:
            options = dist.ProcessGroupGloo._Options()
            options._timeout = timeout
            options._devices = shared_devices(os.environ["GLOO_SOCKET_IFNAME"])
        create(group, store, index, size, options)

    dist.ProcessGroupGloo.__init__ = create_on_shared_device


def _serve(environment, pipe, shares_polling):
    global backend
    os.environ.update(environment)
    torch.set_num_threads(1)
    if shares_polling:
        _poll_on_one_thread()
    if rank():
        _leave_audits_to_the_first_rank()
    while job := pipe.recv():
        module, name, kwargs, backend = job
        strict.use(backend)
        function = getattr(importlib.import_module(module), name)
        torch.manual_seed(0)
        try:
            with warnings.catch_warnings():
                # A test that falls back to a slower path must say that it expects to.
                warnings.simplefilter(
                    "error", importlib.import_module("shardweave").ShardweaveWarning
                )
                pipe.send((True, getattr(function, "body", function)(**kwargs)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Pool:
    def __init__(self, size, is_kept=False):
        port, shares_polling = free_port(), is_kept and backend != "nccl"
        # A fork cannot use CUDA if any import before it has looked for a GPU.
        context = multiprocessing.get_context("spawn") if backend == "nccl" else _CONTEXT
        self.pipes, self.processes = [], []
        for index in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(environment_of(index, size, port), theirs, shares_polling)
            )
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def outcomes(self, function, kwargs, seconds=240, after_failure=240):
        """For each rank (True, result), (False, traceback), or None if it died or hung."""
        for pipe in self.pipes:
            pipe.send((function.__module__, function.__name__, kwargs, backend))
        outcomes, waiting = [None] * len(self.pipes), list(self.pipes)
        deadline = time.monotonic() + seconds
        while waiting and (ready := wait(waiting, max(0, deadline - time.monotonic()))):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    passed, _ = outcomes[self.pipes.index(pipe)] = pipe.recv()
                except (EOFError, ConnectionError):
                    continue
                if not passed:
                    deadline = min(deadline, time.monotonic() + after_failure)
        return outcomes

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def run(size, function, **kwargs):
    """Every rank's result. A failure on any rank fails the test."""
    if size not in _pools:
        _pools[size] = Pool(size, is_kept=True)
    outcomes = _pools[size].outcomes(function, kwargs, after_failure=2)
    if all(outcome and outcome[0] for outcome in outcomes):
        return [result for _, result in outcomes]
    _pools.pop(size).close()
    failures = {o[1]: index for index, o in enumerate(outcomes) if o and not o[0]}
    report = "\n".join(f"rank {index}: {text}" for text, index in failures.items())
    raise AssertionError(report or "a rank died or hung")


def run_fresh(size, function, seconds=60, after_failure=240, **kwargs):
    """The outcomes on ranks of their own, for tests that break them."""
    pool = Pool(size)
    try:
        return pool.outcomes(function, kwargs, seconds, after_failure)
    finally:
        pool.close()


def errors_of(size, function, **kwargs):
    """Each rank's last line of traceback onwards; None for one that is gone."""
    outcomes = run_fresh(size, function, **kwargs)
    assert not any(outcome and outcome[0] for outcome in outcomes), outcomes
    return [outcome and outcome[1].rpartition("shardweave.errors.")[2] for outcome in outcomes]


def on_ranks(size):
    """Run the test on `size` ranks: a number, or a function of the test's arguments."""

    def decorate(body):
        @functools.wraps(body)
        def test(**kwargs):
            run(size(kwargs) if callable(size) else size, body, **kwargs)

        test.body = body
        return test

    return decorate


def close_all():
    while _pools:
        _pools.popitem()[1].close()
