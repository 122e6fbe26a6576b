"""`shardrun train --profile`."""

import json

import pytest
from support.jobs import DEADLINE, Job, shardrun, wait_for

PARTS = ["compute", "gathers", "reduction", "optimizer", "data", "peers", "other"]


def read(job, name):
    return json.loads((job.output / "profile" / name).read_text())


def self_times(events):
    """Each event of one thread with its time outside its children, in ns. They must nest."""
    stack, found = [], []
    for event in events:
        start, length = round(1000 * event["ts"]), round(1000 * event["dur"])
        while stack and stack[-1]["end"] <= start:
            stack.pop()
        # A double holds a large time stamp only to a few nanoseconds.
        assert length >= 0 and (not stack or start + length <= stack[-1]["end"] + 8), event
        if stack:
            stack[-1]["self"] -= length
        stack.append(event | {"end": start + length, "self": length})
        found.append(stack[-1])
    return found


def test_a_profile_changes_no_result_and_its_breakdown_adds_up_its_trace(tmp_path):
    keys = {"bf16": True, "gradient_accumulation_steps": 2, "gradient_checkpointing": True, "max_steps": 4}
    keys["deepspeed"] = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
    plain, job = Job(tmp_path / "a", **keys).train(), Job(tmp_path / "b", **keys).train("--profile")
    assert job.metrics("loss") == plain.metrics("loss")
    assert job.model_bytes() == plain.model_bytes()
    assert not (plain.output / "profile").exists()
    assert all(f"{part} " in job.console for part in PARTS)

    for rank in range(2):
        events = read(job, f"rank-{rank}.trace.json")["traceEvents"]
        assert {event["pid"] for event in events} == {rank}
        threads = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
        spans = {
            name: self_times(event for event in events if event["ph"] == "X" and event["tid"] == thread)
            for name, thread in threads.items()
        }
        names = [span["name"] for span in spans["training"]]
        assert [names.count(name) for name in ("step", "forward", "backward")] == [4, 8, 8]
        assert any(name.startswith("aten::") for name in names)

        breakdown = read(job, f"rank-{rank}.json")
        training = breakdown["threads"][0]
        later = spans["training"][names.index("step", 1) :]
        expected = {part: sum(s["self"] for s in later if s["cat"] == part) / 3e6 for part in PARTS}
        assert breakdown["steps"] == 3
        assert training["parts_ms"] == pytest.approx(expected)
        assert training["ms"] == pytest.approx(sum(expected.values()))
        assert all(expected[part] > 0 for part in ("compute", "optimizer", "data"))
        times = [span["self_ms"] for span in training["top"]]
        assert times and times == sorted(times, reverse=True)


def test_a_stopped_job_leaves_its_profile(tmp_path):
    job = Job(tmp_path, max_steps=10**6, nproc_per_node=1)
    with job.start("--profile") as process:
        try:
            wait_for(lambda: len(job.metrics()) > 1, "two steps")
            shardrun("stop", job.output)
            assert process.wait(DEADLINE) == 75
        finally:
            process.kill()
    assert read(job, "rank-0.json")["steps"] == len(job.metrics()) - 1
