"""Blocks that glibc maps anew at each use get huge pages."""

import platform
import re
from pathlib import Path

import pytest
import torch

from shardweave import devices
from shardweave.devices import allocator


def flags_at(address):
    mappings = Path("/proc/self/smaps").read_text()
    for start, end, flags in re.findall(r"^(\w+)-(\w+) .*?^VmFlags: (.*?)$", mappings, re.M | re.S):
        if int(start, 16) <= address < int(end, 16):
            return flags.split()
    raise LookupError(address)


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not Path("/sys/kernel/mm/transparent_hugepage").exists(),
    reason="needs glibc and transparent huge pages",
)
def test_a_large_tensor_asks_for_huge_pages():
    tensor = devices.HOST.empty([2, allocator.LARGEST_KEPT], torch.uint8)
    assert "hg" in flags_at(tensor[1].data_ptr())
