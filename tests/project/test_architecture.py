"""What docs/architecture.md quotes is what the code does."""

import re
import sys
from pathlib import Path

from commands import execute_ranks

from shardweave import passes

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
SCRIPT, *OWN_PASSES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def test_the_tiny_model_dumps_what_is_quoted(tmp_path):
    (tmp_path / "tiny.py").write_text(SCRIPT)
    switch = {"SHARDWEAVE_DUMP": str(tmp_path / "dump")}
    outcomes = execute_ranks(2, sys.executable, tmp_path / "tiny.py", changes=lambda rank: switch)
    assert [status for status, _ in outcomes] == [0, 0], outcomes
    captured, rewritten, program = re.findall(
        r"`(dump/\S+)`:\n\n```text\n(.*?)```", PAGE, re.DOTALL
    )
    for path, quoted in (captured, rewritten):
        assert (tmp_path / path).read_text() == quoted

    def whatever_the_costs(text):
        """Measured costs decide the buckets and the order, but not the compute or the frees."""
        return sorted(line for line in text.splitlines() if not re.search("gather|reduce", line))

    path, quoted = program
    assert whatever_the_costs((tmp_path / path).read_text()) == whatever_the_costs(quoted)


def test_every_pass_is_listed_in_order():
    section = PAGE.partition("### The passes")[2].partition("###")[0]
    names = dict.fromkeys(rewrite.__name__ for rewrite in passes.PASSES)
    assert re.findall(r"^\| `(\w+)`", section, re.MULTILINE) == list(names)


def test_the_quoted_passes_are_the_tested_ones():
    tested = (ROOT / "tests/passes/test_own_pass.py").read_text()
    assert [quoted in tested for quoted in OWN_PASSES] == [True, True]
