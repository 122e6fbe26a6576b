import json
import resource

import pytest
from support.jobs import Job, shardrun, write_config, write_rows

# 7.50B parameters, the ZeRO paper's example.
LARGE = {
    "n_embd": 4096,
    "n_head": 32,
    "n_layer": 36,
    "n_inner": 16384,
    "vocab_size": 60000,
    "n_positions": 1024,
}


def plan(job, *flags):
    return json.loads(shardrun("plan", job.file, "--json", *flags))


@pytest.fixture
def large(tmp_path):
    return Job(tmp_path, model_name_or_path=write_config(tmp_path / "large", **LARGE), bf16=True)


def test_state_follows_the_formulas_at_any_world_size(large):
    report = plan(large, "--world_size", 64, "--device_memory", 80)
    p, n = report["parameters"], 64
    state = {
        (c["zero_stage"], c["offload_optimizer"], c["offload_param"]): c["state"] for c in report["choices"]
    }
    expected = {
        (0, "none", "none"): (18 * p, 0, 0),
        (1, "none", "none"): (6 * p + 12 * p / n, 0, 0),
        (2, "none", "none"): (2 * p + 16 * p / n, 0, 0),
        (3, "none", "none"): (16 * p / n, 0, 0),
        (2, "cpu", "none"): (2 * p, 16 * p / n, 0),
        (3, "cpu", "none"): (2 * p / n, 16 * p / n, 0),
        (3, "nvme", "nvme"): (0, 0, 18 * p / n),
    }
    for choice, places in expected.items():
        assert tuple(state[choice].values()) == pytest.approx(places, rel=1e-3), choice
    assert not large.output.exists()


@pytest.mark.parametrize(
    ("ranks", "gigabytes", "accumulation", "fastest"),
    [(64, 80, 4, (1, "none")), (64, 80, 1, (2, "none")), (64, 12, 1, (3, "none")), (2, 24, 1, (2, "cpu"))],
)
def test_picks_the_fastest_choice_that_fits(large, ranks, gigabytes, accumulation, fastest):
    large.update(gradient_accumulation_steps=accumulation)
    best = plan(large, f"--world-size={ranks}", "--device_memory", gigabytes, "--host_memory", 200)["fastest"]
    assert (best["zero_stage"], best["offload_optimizer"]) == fastest


def test_a_gpu_has_room_left_for_nccl_and_the_allocators_gaps(large):
    def beyond_tensors(ranks):
        job = plan(large, "--world_size", ranks, "--device_memory", 80)["job"]
        return job["process"]["device"] - (job["buffers"]["device"] + job["activations"]["device"]) // 10

    alone, eight, many = map(beyond_tensors, (1, 8, 64))
    assert alone == 10**9 + 66 * 2**20
    assert eight == many == alone + 3 * 2**30


def test_counts_evaluation_where_it_needs_more_than_training(large, tmp_path):
    rows = write_rows(tmp_path / "validation.jsonl", [{"input_ids": [1] * 1001}] * 8)
    activations = plan(large.update(validation_file=rows))["job"]["activations"]["host"]
    assert activations == pytest.approx(8 * 1000 * LARGE["vocab_size"] * 2, rel=0.1)


def test_the_advice_turns_the_jobs_own_offload_off(tmp_path):
    job = Job(tmp_path, zero_stage=3, offload_optimizer="cpu", offload_param="cpu")
    flags = shardrun("plan", job.file).rpartition("fits is ")[2].split()
    report = plan(job, *flags)
    assert report["job"]["offload_optimizer"] == "none"
    assert report["job"] == report["fastest"]


def test_says_where_each_setting_came_from(tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3}}')
    settings = plan(Job(tmp_path, deepspeed="ds.json"), "--seed", 7)["settings"]
    assert settings["seed"] == {"value": "7", "source": "--seed"}
    assert "job.json" in settings["learning_rate"]["source"]
    assert settings["zero_stage"]["value"] == "3"
    assert "ds.json" in settings["zero_stage"]["source"]


def test_train_refuses_what_plainly_cannot_fit_with_the_same_table(tmp_path):
    job = Job(tmp_path, model_name_or_path=write_config(tmp_path / "huge", **LARGE | {"n_embd": 2**17}))
    console = job.train(expect=2).console
    header = next(line for line in shardrun("plan", job.file).splitlines() if "activations" in line)
    assert console.count(header) == 1
    assert "cannot fit" in console
    assert job.metrics() == []


@pytest.mark.parametrize(
    ("sizes", "length", "answer"),
    [
        ({"n_embd": 2**26, "n_inner": 2**26, "n_layer": 1000}, 4, "parameters, which cannot fit"),
        (
            {"n_embd": 2, "n_head": 1, "n_inner": 2**26, "n_layer": 1000},
            2**18,
            "activations, which cannot fit",
        ),
        ({"n_embd": 2**15, "n_inner": 2**17, "n_layer": 1000}, 4, "No choice fits"),
    ],
)
def test_absurd_sizes_never_fit(tmp_path, sizes, length, answer):
    model = write_config(tmp_path / "absurd", **LARGE | {"n_positions": length} | sizes)
    rows = write_rows(tmp_path / "long.jsonl", [{"input_ids": [1] * length}])
    job = Job(tmp_path, model_name_or_path=model, train_file=rows, nproc_per_node=1, block_size=length)
    expect = 2 if "cannot" in answer else 0
    assert answer in shardrun("plan", job.file, "--host_memory", 1000, expect=expect)


@pytest.mark.no_asan("it cannot start under a limit on data")
def test_running_out_of_memory_prints_the_table(tmp_path):
    """The limit leaves room to start, and none for the 1.2 GB of logits."""
    model = write_config(tmp_path / "wide", vocab_size=2_000_000)
    rows = write_rows(tmp_path / "long.jsonl", [{"input_ids": [1] * 20}] * 8)
    job = Job(tmp_path, model_name_or_path=model, train_file=rows, nproc_per_node=1, max_restarts=0)
    needs = plan(job.update(per_device_train_batch_size=8))["job"]
    limit = needs["state"]["host"] + needs["activations"]["host"] * 3 // 4
    job.train(expect=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (limit, limit)))
    assert job.console.count("<- this job") == 1
    assert "out of host memory" in job.console.splitlines()[-1]


def test_bad_input_exits_2(tmp_path):
    assert "--world_size is '0'" in shardrun("plan", Job(tmp_path).file, "--world_size", 0, expect=2)
    assert "absent.csv" in shardrun("plan", Job(tmp_path, train_file="absent.csv").file, expect=2)


def advice_in(answer):
    return answer.partition("It fits with ")[2].split()


def test_the_first_line_says_whether_the_job_fits_and_what_would(large):
    machine = ["--world_size", 64, "--device_memory", 40, "--host_memory", 200]
    answer = shardrun("plan", large.file, *machine, "--zero_stage", 0).splitlines()[0]
    assert answer.startswith("The job does not fit on 64 GPU ranks with --zero_stage 0. ")
    answer = shardrun("plan", large.file, *machine, *advice_in(answer)).splitlines()[0]
    assert answer == "The job fits on 64 GPU ranks with --zero_stage 2"


def test_a_job_that_fits_at_no_stage_is_given_a_batch_that_does(large):
    large.update(train_file=None, per_device_train_batch_size=512)
    machine = ["--world_size", 64, "--device_memory", 40, "--host_memory", 200]
    report = plan(large, *machine)
    assert report["fastest"] is None
    assert "--per_device_train_batch_size" in report["answer"]
    advice = [str(large.folder) if word == "FOLDER" else word for word in advice_in(report["answer"])]
    assert plan(large, *machine, *advice)["job"]["fits"]


def test_a_job_that_would_nearly_fill_a_gpu_does_not_fit(large):
    def on_gpus_of(gigabytes):
        return plan(large, "--world_size", 64, "--device_memory", gigabytes, "--host_memory", 200)

    needed = on_gpus_of(80)["job"]["total"]["device"] / 1e9
    tight = on_gpus_of(needed * 1.05)
    assert not tight["job"]["fits"]
    assert tight["headroom"]["device"] == pytest.approx(tight["capacity"]["device"] / 10)
    assert on_gpus_of(needed * 1.15)["job"]["fits"]


def test_without_data_it_assumes_a_task_and_rows_and_says_so(large, tmp_path):
    rows = write_rows(tmp_path / "full.jsonl", [{"input_ids": [1] * 256}] * 8)
    with_data = plan(large.update(train_file=rows))
    assumed = plan(large.update(train_file=None, task=None), "--max_seq_length", 256)
    assert assumed["job"]["activations"] == with_data["job"]["activations"]
    assert (with_data["assumed_row_length"], assumed["assumed_row_length"]) == (None, 256)
    console = shardrun("plan", large.file)
    assert "task causal_lm" in console
    assert "taken to have 1024 tokens" in console
    assert "train_file" not in console


def test_without_data_or_a_length_of_training_the_total_on_disk_is_unknown(tmp_path):
    flags = ["--model_name_or_path", write_config(tmp_path, "bert"), "--eval_strategy", "epoch"]
    console = shardrun("plan", *flags)
    assert "23 tokens and 2 classes" in console
    assert "set save_total_limit" in console
    assert "With 3 checkpoints" in shardrun("plan", *flags, "--save_total_limit", 3)


@pytest.mark.parametrize(
    "keys",
    [
        {"save_steps": 4},
        {"save_steps": 1, "save_total_limit": 3, "save_only_model": True, "export_dtype": "bf16"},
        {"save_steps": 0.5, "freeze_parameters": "wte", "zero_stage": 3},
    ],
)
def test_sizes_on_disk_are_those_of_a_real_run(tmp_path, keys):
    def size(files):
        return sum(file.stat().st_size for file in files)

    job = Job(tmp_path, model_name_or_path=write_config(tmp_path / "wide", vocab_size=50_000), **keys)
    planned = plan(job)["output"]
    job.train()
    checkpoints = list(job.output.glob("checkpoint-*"))
    exported = size([job.output / "model.safetensors", *job.output.glob("*config.json")])
    assert planned["checkpoints_kept"] == len(checkpoints)
    # The files' headers and the manifest are not counted.
    assert planned["checkpoint"] == pytest.approx(size(job.output.glob("checkpoint-6/*")), rel=0.01)
    assert planned["export"] == pytest.approx(exported, rel=0.01)
    assert planned["kept"] == pytest.approx(size(job.output.glob("checkpoint-*/*")) + exported, rel=0.01)
