"""A default memory budget stays inside the limit of a container or a Slurm job."""

import pytest

from shardweave import devices
from shardweave.devices import containers

VERSION_2 = {
    "proc/self/cgroup": "0::/job/task\n",
    "sys/fs/cgroup/job/task/memory.max": "max\n",
    "sys/fs/cgroup/job/memory.max": "1000\n",
    "sys/fs/cgroup/job/memory.current": "700\n",
    "sys/fs/cgroup/job/memory.stat": "anon 500\ninactive_file 200\n",
}
# Docker names the group as the host sees it, but mounts it at the top.
VERSION_1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200\n",
}


@pytest.mark.parametrize(("files", "left"), [(VERSION_2, [500]), (VERSION_1, [500]), ({}, [])])
def test_what_is_left_counts_the_page_cache_as_free(files, left, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(containers.free_bytes(tmp_path)) == left


def test_ranks_share_the_tightest_limit(monkeypatch):
    monkeypatch.setattr(containers, "free_bytes", lambda: [4000, 1000])
    assert devices.HOST.free_bytes(ranks_on_host=2) == 500
