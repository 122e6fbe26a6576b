from shardrun.integrations.refusals import missing_from, refused

MoE = refused(f"{__name__}.MoE")
__getattr__ = missing_from(__name__)
