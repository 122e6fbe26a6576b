"""Has a Trainer that will use the facade import it before train() is called. Other Trainers pay nothing."""

import functools
import importlib
import sys
from typing import Any


def import_facade_early() -> None:
    """On a CPU, the Trainer would first import it inside train(), too late for the hooks that wait for it."""
    trainer = sys.modules["transformers.trainer"].Trainer
    original = trainer.__init__

    @functools.wraps(original)
    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.is_deepspeed_enabled:
            importlib.import_module("deepspeed")

    trainer.__init__ = initialize
