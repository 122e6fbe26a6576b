"""What some architectures need that the others do not. Each goes by a field of the text's configuration."""

from typing import Any


def reads_last_column(text: Any) -> bool:
    """XLNet's classifier does, whatever the mask says. Its positions are relative, so rows may be shifted."""
    return getattr(text, "summary_type", None) == "last"


def changes_on_short_rows(text: Any) -> bool:
    """One short row switches BigBird to full attention for good, so it must get no trial."""
    return getattr(text, "attention_type", None) == "block_sparse"


def keep_weights_in_evaluation(config: Any) -> None:
    """RWKV would divide its weights in place to evaluate, and a checkpoint or an export would keep that."""
    if hasattr(config, "rescale_every"):
        config.rescale_every = 0
