from shardrun.integrations.refusals import missing_from


class DeepSpeedOptimizer:
    """The base of DeepSpeed's wrappers. Here an engine's optimizer is not wrapped."""


__getattr__ = missing_from(__name__)
