"""Slots and threads follow what the container really has."""

import os

import psutil
import pytest

from sagetext.contract.errors import SagetextError
from sagetext.engine.requests import EngineOptions
from sagetext.engine.resources import GIB, core_limit, memory_limit, plan_capacity, thread_count

GPT2 = {"context_length": 1024, "position_bytes": 73_728, "weight_bytes": 616 * 10**6}
GPT2_MEDIUM = {"context_length": 1024, "position_bytes": 196_608, "weight_bytes": 1800 * 10**6}
LONG_LLAMA = {"context_length": 131_072, "position_bytes": 65_536, "weight_bytes": 6500 * 10**6}


def test_a_file_of_prompts_gets_a_larger_batch_as_far_as_it_fits():
    def slots(memory, **options):
        return plan_capacity(EngineOptions(**options), memory=memory * GIB, **GPT2).slots

    assert (slots(16), slots(16, interactive=False)) == (16, 32)
    assert slots(2, interactive=False) == slots(2) < 16
    assert slots(16, interactive=False, max_batch_size=4) == 4


def machine(root, membership, files):
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        path = root / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n", encoding="utf-8")
    return root


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": GIB, "cpu.max": "40000 100000"}),
        (
            "0::/pod/box",
            {
                "pod/box/memory.max": "max",
                "pod/box/cpu.max": "max 100000",
                "pod/memory.max": GIB,
                "pod/cpu.max": "40000 100000",
            },
        ),
        (
            "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
            {
                "memory/memory.limit_in_bytes": GIB,
                "cpu/cpu.cfs_quota_us": 40000,
                "cpu/cpu.cfs_period_us": 100000,
            },
        ),
    ],
    ids=["version 2", "an ancestor's limit", "version 1"],
)
def test_a_cgroup_has_the_last_word(tmp_path, membership, files):
    root = machine(tmp_path, membership, files)
    assert (memory_limit(root), core_limit(root)) == (GIB, 0.4)
    assert thread_count(EngineOptions(), root) == 1
    assert thread_count(EngineOptions(threads=3), root) == 3


def test_without_limits_it_is_the_machine(tmp_path):
    unlimited = {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}
    for root in (tmp_path / "no cgroups", machine(tmp_path, "2:cpu:/", unlimited)):
        assert memory_limit(root) == psutil.virtual_memory().total
        assert 1 <= core_limit(root) <= os.cpu_count()


@pytest.mark.parametrize(
    ("model", "gib", "slots"),
    [(GPT2, 4, 16), (GPT2, 2, 10), (GPT2_MEDIUM, 4, 6), (LONG_LLAMA, 16, 4)],
)
def test_the_defaults_fit_with_every_slot_full(model, gib, slots):
    capacity = plan_capacity(EngineOptions(), memory=gib * GIB, **model)
    cache = capacity.slots * capacity.context_length * model["position_bytes"]
    assert capacity.slots == slots
    assert capacity.context_length >= min(model["context_length"], 2048)
    assert model["weight_bytes"] + cache < 0.8 * gib * GIB


def test_shorter_limits_make_room_for_more_slots():
    options = EngineOptions(max_prompt_tokens=200, max_new_tokens=56)
    capacity = plan_capacity(options, memory=4 * GIB, **GPT2_MEDIUM)
    assert (capacity.slots, capacity.context_length) == (16, 256)


@pytest.mark.parametrize(
    ("options", "gib", "fix"),
    [
        (EngineOptions(max_batch_size=32), 4, "max_batch_size to 6"),
        (EngineOptions(), 2, "more memory"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_fix(options, gib, fix):
    with pytest.raises(SagetextError, match=f"there is {gib}.0 GiB.*{fix}"):
        plan_capacity(options, memory=gib * GIB, **GPT2_MEDIUM)
