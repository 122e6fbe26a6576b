from shardrun.integrations.refusals import missing_from

from . import adagrad, adam, lamb, lion

__getattr__ = missing_from(__name__)
