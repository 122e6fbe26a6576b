import json
import shutil
import subprocess

import numpy as np
import onnx
import pytest

TYPES = {"Float": "f4", "Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1", "Byte": "u1", "Bool": "?"}


class Probe:
    """Asks the program onnx_probe, which probe.cpp describes."""

    def __init__(self, process, folder):
        self.process = process
        self.folder = folder

    def ask(self, **request):
        print(json.dumps(request, default=str), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        assert line, f"onnx_probe ended with {self.process.wait()} on {request}"
        reply = json.loads(line)
        if "outputs" in reply:
            reply["outputs"] = [
                np.frombuffer(bytes.fromhex(one["bytes"]), TYPES[one["type"]]).reshape(one["shape"])
                for one in reply["outputs"]
            ]
        return reply

    def describe(self, graph):
        reply = self.ask(graph=graph)
        assert "parameters" in reply, reply
        return reply

    def run(self, graph, inputs, **request):
        """`inputs` are arrays, in the graph's order."""
        files = [self.folder / f"{place}.pb" for place in range(len(inputs))]
        for file, value in zip(files, inputs, strict=True):
            onnx.save_tensor(onnx.numpy_helper.from_array(np.asarray(value)), file)
        reply = self.ask(graph=graph, inputs=files, **request)
        assert "outputs" in reply, reply
        return reply


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    program = shutil.which("onnx_probe")
    assert program, "onnx_probe is not on PATH; run the tests through scripts/test"
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Probe(process, tmp_path_factory.mktemp("inputs"))
