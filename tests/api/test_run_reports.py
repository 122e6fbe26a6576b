"""runs/ as the real TensorBoard reads it, and report.html."""

import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest
from support.jobs import DEADLINE, Job, random_rows, write_rows
from support.running import endless_fake_job, fake_worker

MARKUP = '<b>"it\'s" & <img src=x>'


def tensorboard(job):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    return reader.EventAccumulator(str(job.output / "runs"), size_guidance={"scalars": 0}).Reload()


def assert_has(events, tag, lines, key):
    scalars = events.Scalars(tag)
    assert [scalar.step for scalar in scalars] == [line["step"] for line in lines]
    # Events hold fp32.
    assert [scalar.value for scalar in scalars] == pytest.approx([line[key] for line in lines], rel=2**-23)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.attributes, self.text = set(), set(), ""
        self.feed(html)
        self.timeline = re.findall(r'<td>(\d+)<td class="(\w+)">', html)
        self.curves = [points.split() for points in re.findall(r'<polyline[^>]* points="(.*?)"', html)]

    def handle_starttag(self, tag, attributes):
        self.elements.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def page_of(job):
    return Page((job.output / "report.html").read_text())


@pytest.fixture(scope="module")
def eventful(tmp_path_factory):
    """A real job that loses a worker, goes back to a checkpoint, and is then made longer."""
    folder = tmp_path_factory.mktemp("eventful")
    job = Job(
        folder,
        output_dir=folder / MARKUP,
        nproc_per_node=1,
        max_steps=8,
        save_steps=4,
        validation_file=write_rows(folder / "validation.jsonl", random_rows(5, seed=1)),
        eval_strategy="steps",
        eval_steps=2,
    )
    return job.train(env={"SHARDRUN_INJECT": "kill:generation=0,step=8,after=save"}).train("--max_steps", 12)


def test_tensorboard_has_each_step_once(eventful):
    events = tensorboard(eventful)
    assert eventful.metrics("step") == list(range(1, 13))
    for key in ("loss", "grad_norm", "learning_rate", "epoch"):
        assert_has(events, f"train/{key}", eventful.metrics(), key)
    evaluations = [json.loads(line) for line in (eventful.output / "evaluations.jsonl").open()]
    for key in ("loss", "accuracy"):
        assert_has(events, f"eval/{key}", evaluations, f"eval_{key}")


def test_the_report_covers_every_launch(eventful):
    page = page_of(eventful)
    assert [kind for _, kind in page.timeline if kind != "save"] == [
        "start",
        "fault",
        "restart",
        "end",
        "start",
        "end",
    ]
    assert page.timeline[-2:] == [("12", "save"), ("12", "end")]
    for words in (": succeeded", "Loss", "Learning rate", "Gradient norm", "Throughput", "Memory", "SIGKILL"):
        assert words in page.text
    assert [len(curve) for curve in page.curves[:4]] == [12] * 4
    for line in eventful.metrics():
        assert f"step {line['step']}: {line['loss']:.4g}" in page.text


def assert_is_inert(page):
    assert MARKUP in page.text
    assert not page.elements & {"b", "img", "script", "link", "iframe"}
    assert not page.attributes & {"src", "href"}


def test_the_report_loads_nothing_and_text_stays_text(eventful):
    assert_is_inert(page_of(eventful))


def test_a_browser_agrees(eventful, tmp_path):
    browser = shutil.which("chromium") or pytest.skip("needs chromium")
    flags = (
        "--headless --no-sandbox --disable-gpu --disable-background-networking --no-proxy-server --dump-dom"
    )
    arguments = [*flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}"]
    address = (eventful.output / "report.html").as_uri()
    alone = os.environ | {f"DBUS_{bus}_BUS_ADDRESS": "disabled:" for bus in ("SESSION", "SYSTEM")}
    shown = subprocess.run(
        [browser, *arguments, address], env=alone, capture_output=True, text=True, timeout=DEADLINE
    )
    page = Page(shown.stdout)
    assert_is_inert(page)
    assert page.curves == page_of(eventful).curves


def test_a_tensorboard_that_is_open_forgets_lost_steps(tmp_path):
    with endless_fake_job(tmp_path) as run:
        run.until_step(8)
    job = run.job
    events = tensorboard(job)
    [file] = (job.output / "runs").iterdir()
    with file.open("ab") as torn:
        torn.write(b"\x20\0\0")
    (job.output / "fake-checkpoint").write_text("3")
    job.train("--max_steps", 5, env=fake_worker())
    assert job.metrics("step") == [1, 2, 3, 4, 5]
    for reader in (events.Reload(), tensorboard(job)):
        assert_has(reader, "train/loss", job.metrics(), "loss")


def test_a_fresh_start_drops_the_last_run_but_no_other_file(tmp_path):
    job = Job(tmp_path).train(env=fake_worker())
    foreign = job.output / "runs/notes.txt"
    foreign.write_text("mine")
    job.train("--max_steps", 2, env=fake_worker())
    assert_has(tensorboard(job), "train/loss", job.metrics(), "loss")
    assert page_of(job).timeline == [("0", "start"), ("2", "end")]
    assert foreign.exists()


def test_a_failed_job_has_a_report_with_the_cause(tmp_path):
    job = Job(tmp_path, max_restarts=0).train(
        expect=1, env=fake_worker(SHARDRUN_INJECT="throw:rank=1,step=3")
    )
    assert job.console.splitlines()[-1].removeprefix("error: ") in page_of(job).text


def test_a_report_that_cannot_be_written_does_not_end_the_job(tmp_path):
    job = Job(tmp_path)
    job.output.mkdir()
    (job.output / "runs").write_text("a file")
    (job.output / "report.html/in the way").mkdir(parents=True)
    console = job.train(env=fake_worker()).console
    assert console.count("runs will be incomplete") == console.count("report.html will be incomplete") == 1
    assert len(job.metrics()) == 6


def test_the_report_opens_with_the_model_the_data_and_the_result(eventful):
    opening = (eventful.output / "report.html").read_text().partition("<main>")[2].partition("</section>")[0]
    results = json.loads((eventful.output / "all_results.json").read_text())
    for words in (
        f"from {eventful.keys['model_name_or_path']}, with",
        f"{eventful.keys['train_file']}, with {results['train_samples']} samples",
        f"Perplexity {results['perplexity']:.4g} on 5 validation samples",
    ):
        assert words in Page(opening).text


def test_a_deepspeed_files_tensorboard_block_gets_the_events_too(tmp_path):
    block = {"enabled": True, "output_path": str(tmp_path / "board"), "job_name": "runs"}
    job = Job(tmp_path, nproc_per_node=1, deepspeed={"tensorboard": block}).train()
    assert_has(tensorboard(job), "train/loss", job.metrics(), "loss")
    assert_has(tensorboard(SimpleNamespace(output=tmp_path / "board")), "train/loss", job.metrics(), "loss")
