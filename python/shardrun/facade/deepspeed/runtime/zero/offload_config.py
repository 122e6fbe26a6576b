import enum

from shardrun.integrations.refusals import missing_from, refused


class OffloadDeviceEnum(str, enum.Enum):
    none = "none"
    cpu = "cpu"
    nvme = "nvme"


OffloadStateTypeEnum = refused(f"{__name__}.OffloadStateTypeEnum")
__getattr__ = missing_from(__name__)
