from shardrun.integrations.ds_utils import BuiltIn
from shardrun.integrations.refusals import missing_from

AsyncIOBuilder = type("AsyncIOBuilder", (BuiltIn,), {"NAME": "async_io"})
CPUAdagradBuilder = type("CPUAdagradBuilder", (BuiltIn,), {"NAME": "cpu_adagrad"})
CPUAdamBuilder = type("CPUAdamBuilder", (BuiltIn,), {"NAME": "cpu_adam"})
CPULionBuilder = type("CPULionBuilder", (BuiltIn,), {"NAME": "cpu_lion"})
FusedAdamBuilder = type("FusedAdamBuilder", (BuiltIn,), {"NAME": "fused_adam"})
FusedLambBuilder = type("FusedLambBuilder", (BuiltIn,), {"NAME": "fused_lamb"})
FusedLionBuilder = type("FusedLionBuilder", (BuiltIn,), {"NAME": "fused_lion"})
__getattr__ = missing_from(__name__)
