import json
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file
from support.models import (
    CLASSES,
    Refused,
)


@pytest.fixture(scope="session")
def probe(tmp_path_factory):
    """Asks the program model_probe, which runs the built-in models."""
    program = shutil.which("model_probe")
    assert program, "model_probe is not on PATH; run the tests through scripts/test"
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(folder, task=None, batch=None, **request):
            output = request.get("output") or tmp_path_factory.mktemp("export")
            request = {"folder": str(folder), "label_names": CLASSES} | request | {"output": str(output)}
            if task:
                request["task"] = task
            if batch:
                names = {"labels": "targets"} if task == "regression" else {}
                request["batch"] = {names.get(key, key): batch[key].flatten().tolist() for key in batch}
                rows, length, *_ = batch.get("input_ids", batch.get("features")).shape
                request["batch"] |= {"rows": rows, "length": length}
            print(json.dumps(request), file=process.stdin, flush=True)
            reply = json.loads(process.stdout.readline())
            assert "failure" not in reply, reply["failure"]
            if "input_error" in reply:
                raise Refused(reply["input_error"])
            if task and request.get("save", True):
                reply["weights"] = load_file(output / "model.safetensors")
            if batch and "weights" in reply:
                reply["gradients"] = load_file(output / "gradients")
            return SimpleNamespace(output=output, **reply)

        ask.pid = process.pid
        yield ask
