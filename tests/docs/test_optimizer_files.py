"""An element-wise optimizer is one file: no other source has to name it."""

import re

import pytest
from support.jobs import ROOT

# The C++ API has a name for each of these, and the build keeps them in the order of those names.
NAMED_BY_THE_API = {"runtime/config/engine_config.h", "kernels/optimizers/CMakeLists.txt"}
# DeepSpeed has a class for each of its optimizers, and a new one of ours needs none.
DEEPSPEEDS_NAMES = ("python/shardrun/facade/", "python/shardrun/integrations/ds_")
# A note points to one file as an example, and the Trainer's 8-bit optimizers are refused by name.
MENTIONS = re.compile(r"adagrad\.h is the shortest|\w+_8bit")


# Adam and SGD are defaults elsewhere, and the engine makes a second pass for Lamb.
@pytest.mark.parametrize("name", ["lion", "adagrad"])
def test_only_its_own_file_names_an_optimizer(name: str) -> None:
    folders = [file.parent for file in ROOT.glob("*/CMakeLists.txt") if file.parent.name != "tests"]
    naming = {
        file.relative_to(ROOT).as_posix()
        for folder in folders
        for file in folder.rglob("*")
        if file.suffix in {".h", ".cpp", ".cu", ".cuh", ".py", ".pyi", ".txt", ".proto"}
        and not file.relative_to(ROOT).as_posix().startswith(DEEPSPEEDS_NAMES)
        and re.search(rf"(?<![a-z])k?{name}", MENTIONS.sub("", file.read_text()), re.IGNORECASE)
    }
    assert naming == {f"kernels/optimizers/{name}.h", *NAMED_BY_THE_API}
