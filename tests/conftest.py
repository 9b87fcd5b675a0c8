import contextlib
import gc
import os
from pathlib import Path

import pytest
import ranks

with contextlib.suppress(ImportError):  # The tests for a GPU host do without it.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")

# These take minutes, or need environments of their own. The Makefile names them.
collect_ignore = ["cli/test_commands.py", "cli/test_chat_commands.py", "integrations", "project"]


def pytest_configure():
    gc.set_threshold(50_000)  # As on the ranks: each full collection walks all of torch's objects.


def pytest_addoption(parser):
    parser.addoption(
        "--nccl", action="store_true", help="Run tests/gpu on GPUs, not on a stand-in."
    )


def _matches(item, mark):
    """Whether each argument that `mark` names has the value given, or one of a list of them."""
    return all(
        item.callspec.params[name] in (values if isinstance(values, list) else [values])
        for name, values in mark.kwargs.items()
    )


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        kept = [_matches(item, mark) for mark in item.iter_markers("exhaustive_unless")]
        if kept and not any(kept):
            item.add_marker("exhaustive")
    # The tests of faults mostly wait, so they go first, while the other worker computes.
    items.sort(key=lambda item: item.path.name != "test_faults.py")


@pytest.fixture(scope="session", autouse=True)
def _own_cache_and_ranks(request, tmp_path_factory):
    os.environ["SHARDWEAVE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, paths)
    )  # For the server that forks ranks.
    os.environ["OMP_NUM_THREADS"] = "1"
    if not request.config.getoption("--nccl"):
        # Scalar kernels compile in half the time, and a pool of compilers would import torch anew.
        os.environ.update(TORCHINDUCTOR_VEC_ISA_OK="0", TORCHINDUCTOR_COMPILE_THREADS="1")
    yield
    ranks.close_all()


@pytest.fixture(params=["gloo", "strict"])
def both_backends(request, monkeypatch):
    """Run the test's ranks once on gloo, and once under NCCL's rules."""
    monkeypatch.setattr(ranks, "backend", request.param)


@pytest.fixture
def strict_backend(monkeypatch):
    monkeypatch.setattr(ranks, "backend", "strict")
