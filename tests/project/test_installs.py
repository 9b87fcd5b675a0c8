"""A wheel and a git URL, each installed into a clean environment outside the checkout."""

import os
import sys
import zipfile
from pathlib import Path

import pytest
from commands import execute, metrics

ROOT = Path(__file__).parents[2]


@pytest.mark.exhaustive_unless(source="git")  # Which builds a wheel and installs that.
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installs(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH")
    execute(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assert "shardweave/py.typed" in zipfile.ZipFile(wheel).namelist()
    # An older pip takes a URL without a host for a path.
    url = {"wheel": wheel.as_uri(), "git": f"git+file://localhost{ROOT}"}[source]
    execute(sys.executable, "-m", "venv", "--without-pip", "clean")
    # uv links the dependencies from its cache, and reads pip's local wheels only if told.
    local = [f"--find-links={each}" for each in os.environ.get("PIP_FIND_LINKS", "").split()]
    install = [sys.executable, "-m", "uv", "pip", "install", "--python", "clean", *local]
    install += ["--reinstall-package", "shardweave", "-c", ROOT / "constraints.txt"]
    execute(*install, f"shardweave @ {url}")
    execute("clean/bin/python", "-c", "from shardweave import *; import shardweave.backend")
    assert "pip install '.[train]'" in execute("clean/bin/shardweave", "train", status=1)
    execute(*install, f"shardweave[train] @ {url}")
    flags = "--steps", 5, "--no-compile", "--ranks", 1, "--seq-len", 32, "--output", source
    assert "A sample" in execute("clean/bin/shardweave", "train", *flags)
    assert len(metrics(source)) == 5
