"""What speed.py needs PyTorch for before it times anything: the machine's limits, and initial weights.

It is a program of its own because a child's peak memory starts from that of the process that forks it.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from harness import Json


def best_rate(work: Callable[[], Any], amount: float, device: str) -> float:
    clock = time.perf_counter if device == "cuda" else time.thread_time
    rates: list[float] = []
    deadline = clock() + 0.3
    while len(rates) < 3 or clock() < deadline:
        start = clock()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        rates.append(amount / (clock() - start))
    return max(rates)


def layer_rate(dtype: Any, rows: int, width: int, device: str) -> float:
    """FLOP/s over a dense layer's three matmuls, of which the slowest can be 10 times behind the others."""
    x, weight = (torch.randn(size, width, device=device, dtype=dtype) for size in (rows, width))
    return best_rate(lambda: (x @ weight.T, x @ weight, x.T @ x), 6 * rows * width**2, device)


def machine(device: str) -> Json:
    """Of one thread or one GPU."""
    rows, width = (8192, 8192) if device == "cuda" else (1024, 768)
    flops = {"fp32": layer_rate(torch.float32, rows, width, device)}
    flops["bf16"] = layer_rate(torch.bfloat16, rows if device == "cuda" else 64, width, device)
    if device == "cuda":
        name = torch.cuda.get_device_name()
    else:
        model = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line)
        name = f"{model.split(':')[1].strip()} with {torch.backends.cpu.get_cpu_capability()}"
        if flops["bf16"] > flops["fp32"] / 4:
            flops["bf16"] = layer_rate(torch.bfloat16, rows, width, device)
        x, weight = torch.randn(rows, width), torch.randn(width, width)
        linear = torch.ops.mkldnn._linear_pointwise
        flops["fp32 in oneDNN"] = best_rate(
            lambda: linear(x, weight, None, "none", [], ""), 2 * rows * width**2, device
        )
    sums, terms = torch.ones(2, 1 << 25, device=device)
    bandwidth = best_rate(lambda: sums.add_(terms), 3 * sums.nbytes, device)
    return {"name": name, "torch": torch.__version__, "flops": flops, "bytes_per_second": bandwidth}


def write_model(folder: Path, config: Json) -> int:
    """Returns the number of parameters."""
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    classifies = "num_labels" in config
    kind = (
        transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModelForCausalLM
    )
    model = kind.from_config(transformers.AutoConfig.for_model(**config))
    model.save_pretrained(folder)
    return int(model.num_parameters())


if __name__ == "__main__":
    device, models = sys.argv[1], json.loads(sys.argv[2])
    torch.set_num_threads(1)
    for folder, config in models.items():
        parameters = write_model(Path(folder), config)
        Path(folder, "parameters").write_text(str(parameters))
    print(json.dumps(machine(device) | {"device": device}))
