from shardrun.integrations.refusals import missing_from, refused

LayerSpec = refused(f"{__name__}.LayerSpec")
PipelineEngine = refused(f"{__name__}.PipelineEngine")
PipelineModule = refused(f"{__name__}.PipelineModule")
TiedLayerSpec = refused(f"{__name__}.TiedLayerSpec")
__getattr__ = missing_from(__name__)
