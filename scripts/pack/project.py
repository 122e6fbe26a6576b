"""What the packages say about the project."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Those of the build's environment that are compiled in, or copied in, without a library of their own.
COMPILED_IN = {"ca-certificates", "cli11", "fmt", "libboost-headers", "nlohmann_json", "xxhash"}


def version() -> str:
    found: list[str] = re.findall(r"project\(shardrun VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())
    return found[0]


def metadata() -> str:
    # With bounds on torch, pip would replace the user's own. The commands say when it does not fit.
    return f"""Metadata-Version: 2.4
Name: shardrun
Version: {version()}
Summary: Trains models that are too large for one GPU, with ZeRO stages 0 to 3 on LibTorch
License-Expression: Apache-2.0
Requires-Python: >=3.10
Requires-Dist: torch
Requires-Dist: numpy
Description-Content-Type: text/markdown

{(ROOT / "README.md").read_text()}"""


def source_files(*folders: str) -> list[str]:
    """Those that git has or would take, as they are in the checkout."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *folders]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    return sorted(name for name in names if (ROOT / name).is_file())
