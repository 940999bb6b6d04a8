import os

import pytest
from systems import not_on_windows

from brograph.system import cpus
from brograph.system.cpus import available_cores, cpu_quota


def fake_process(folder, groups, mounts, files):
    """A /proc/self. Each mount is (root, folder, filesystem type, options)."""
    lines = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
    for root, point, kind, options in mounts:
        escaped = str(folder / point).replace(" ", "\\040")
        lines.append(f"30 22 0:26 {root} {escaped} rw,nosuid shared:4 master:2 - {kind} cgroup {options}")
    for name, text in {"cgroup": groups, "mountinfo": "\n".join(lines), **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")
    return folder


@pytest.mark.parametrize(
    ("outer", "inner", "quota"),
    [
        ("max 100000", "max 100000", None),
        ("max 100000", "250000 100000", 2.5),
        ("100000 200000", "300000 100000", 0.5),
        ("400000 100000", "", 4),
        ("1 0", "nonsense", None),
    ],
)
@not_on_windows("has no colons in names")
def test_the_tightest_cgroup2_limit_counts(tmp_path, outer, inner, quota):
    files = {"the groups/a/cpu.max": outer, "the groups/a/b:c/cpu.max": inner, "the groups/other/cpu.max": "1 100"}
    assert cpu_quota(fake_process(tmp_path, "0::/a/b:c", [("/", "the groups", "cgroup2", "rw")], files)) == quota


@pytest.mark.parametrize(("microseconds", "quota"), [("150000", 1.5), ("-1", None)])
def test_cgroup1_reads_the_cpu_controller(tmp_path, microseconds, quota):
    groups = "5:cpuset:/elsewhere\n4:cpu,cpuacct:/job\n3:memory:/elsewhere\n0::/"
    mounts = [
        ("/", "set", "cgroup", "rw,cpuset"),
        ("/", "cpu", "cgroup", "rw,cpu,cpuacct"),
        ("/", "v2", "cgroup2", "rw"),
    ]
    files = {"cpu/job/cpu.cfs_quota_us": microseconds, "cpu/job/cpu.cfs_period_us": "100000", "set/job/cpu.max": "1 9"}
    assert cpu_quota(fake_process(tmp_path, groups, mounts, files)) == quota


@pytest.mark.parametrize(("group", "quota"), [("/docker/x", 3), ("/docker/x/inner", 2), ("/", 3)])
def test_a_container_sees_only_its_subtree(tmp_path, group, quota):
    files = {"groups/cpu.max": "300000 100000", "groups/inner/cpu.max": "200000 100000"}
    assert cpu_quota(fake_process(tmp_path, f"0::{group}", [("/docker/x", "groups", "cgroup2", "rw")], files)) == quota


def test_missing_or_garbled_files_mean_no_quota(tmp_path):
    assert cpu_quota(tmp_path) is None
    assert cpu_quota(fake_process(tmp_path, "garbled", [], {})) is None


@pytest.mark.parametrize(("quota", "expected"), [(None, 4), (0.2, 1), (2.9, 2), (64, 4)])
def test_the_quota_limits_the_affinity_mask(monkeypatch, quota, expected):
    monkeypatch.setattr(cpus, "_cores_in_mask", lambda: 4)
    monkeypatch.setattr(cpus, "cpu_quota", lambda: quota)
    assert available_cores() == expected


def test_hyperthreads_count_once(tmp_path):
    for cpu in range(8):
        (topology := tmp_path / f"cpu{cpu}" / "topology").mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    assert [cpus.cores_of(mask, tmp_path) for mask in (range(8), [0, 4], [0, 1, 5], [0, 8, 9])] == [4, 1, 2, 3]


def test_the_system_says_how_many_cores_there_are():
    assert 1 <= cpus._cores_in_mask() <= os.cpu_count()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity masks")
def test_a_real_affinity_mask_is_obeyed():
    mask = os.sched_getaffinity(0)
    assert 1 <= available_cores() <= len(mask)
    os.sched_setaffinity(0, [min(mask)])
    try:
        assert available_cores() == 1
    finally:
        os.sched_setaffinity(0, mask)
