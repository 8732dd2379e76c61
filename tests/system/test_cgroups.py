import pytest

from asr_core.system import cgroups


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sixteen cores, and control groups with the given files."""

    def set_up(membership, files):
        for name, text in {**files, "membership": membership}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(16)))
    return set_up


def version_1(quota, folder="cpu"):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "450000 100000"}, 4),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/job/step", {"job/cpu.max": "300000 50000", "job/step/cpu.max": "max 100000"}, 6),
        ("0::/mine", {"theirs/cpu.max": "100000 100000"}, 16),
        ("3:cpuset:/\n2:cpu,cpuacct:/job", version_1(-1) | version_1(300_000, "cpu/job"), 3),
        (
            "2:cpu,cpuacct:/docker/abc",
            version_1(200_000),
            2,
        ),  # a container sees its own as the root
    ],
)
def test_a_quota_at_any_level_limits_the_cores(machine, membership, files, cores):
    machine(membership, files)
    assert cgroups.usable_cores() == cores


def test_ranks_share_only_the_cores_that_they_have_in_common(machine):
    mine = set(range(16))
    others = set(range(16, 32))
    assert cgroups.usable_cores([mine] * 3) == 5
    assert cgroups.usable_cores([mine, others]) == 16
    assert cgroups.usable_cores([mine, mine, others, others]) == 8
    machine("0::/", {"cpu.max": "1200000 100000"})
    assert cgroups.usable_cores([mine, others]) == 6


def test_a_groups_memory_limit_counts_without_its_idle_cache(machine):
    files = {"memory.max": 5000, "memory.current": 3000, "memory.stat": "inactive_file 500"}
    machine("0::/job", files)
    assert cgroups.available_bytes() == 2500
