from shardrun.integrations.refusals import missing_from, refused

FlopsProfiler = refused(f"{__name__}.FlopsProfiler")
get_model_profile = refused(f"{__name__}.get_model_profile")
__getattr__ = missing_from(__name__)
