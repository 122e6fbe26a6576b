from shardrun.integrations.refusals import missing_from

from . import adagrad, adam, aio, lamb, lion, op_builder

__compatible_ops__ = {builder.NAME: True for builder in op_builder.BuiltIn.__subclasses__()}
__getattr__ = missing_from(__name__)
