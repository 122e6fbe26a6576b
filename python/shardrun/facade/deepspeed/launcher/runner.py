from shardrun.integrations.refusals import missing_from

DEEPSPEED_ENVIRONMENT_NAME = ".deepspeed_env"
__getattr__ = missing_from(__name__)
