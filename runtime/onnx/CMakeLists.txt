# The file format alone, without LibTorch.
shardrun_library(onnx_file
  SOURCES file/document.cpp file/graph_export.cpp file/limits.cpp file/reader.cpp file/wire.cpp file/writer.cpp
  PUBLIC shardrun::base shardrun::checkpoint)

shardrun_library(onnx
  SOURCES
    graph_config.cpp graph_model.cpp trainable_graph.cpp
    operators/attention.cpp operators/call.cpp operators/elementwise.cpp operators/indexing.cpp
    operators/layers.cpp operators/operator.cpp operators/recurrent.cpp operators/reductions.cpp
    operators/shapes.cpp operators/windows.cpp
    prepare/clues.cpp prepare/flat_graph.cpp prepare/head.cpp prepare/merged_weights.cpp
    prepare/signature.cpp prepare/weight_links.cpp prepare/weights.cpp
    program/executor.cpp program/fusion.cpp program/lowering.cpp program/program.cpp
  PUBLIC shardrun::models shardrun::onnx_file
  PRIVATE shardrun::zero_access)
