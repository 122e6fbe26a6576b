"""The PyTorch Lightning strategy. Importing this module registers its names, DeepSpeed's among them."""

import importlib
import importlib.util
import sys
from typing import Any

from .integrations.lightning_strategy import make_strategy


def strategy_class(package: str) -> Any:
    """The strategy for "lightning.pytorch" or for "pytorch_lightning", whose classes are unrelated."""
    strategies = importlib.import_module(f"{package}.strategies")
    strategy = make_strategy(package)
    strategy.register_strategies(strategies.StrategyRegistry)
    return strategy


def _register() -> Any:
    """With both packages installed, returns the class for the one that the program has imported."""
    packages = ["lightning.pytorch", "pytorch_lightning"]
    packages = [package for package in packages if importlib.util.find_spec(package.partition(".")[0])]
    if not packages:
        raise ModuleNotFoundError("shardrun.lightning needs the package lightning or pytorch_lightning")
    packages.sort(key=lambda package: package not in sys.modules)
    return [strategy_class(package) for package in packages][0]


ShardrunStrategy = _register()
