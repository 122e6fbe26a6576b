#pragma once

#include <string_view>

#include "runtime/checkpoint/model_export.h"

namespace shardrun::onnx {

inline constexpr const char* kGraphFile = "model.onnx";
inline constexpr const char* kGraphDataFile = "model.onnx.data";
/// A checkpoint's attachment: what write_skeleton() gave.
inline constexpr const char* kSkeletonFile = "graph.skeleton";

/// Makes an export write the skeleton's graph in place of safetensors, with each weight in the type that
/// it had. The weights are external data if any was, or if they would not fit in one file.
void export_as_graph(checkpoint::ModelExport& model, std::string_view skeleton);

}  // namespace shardrun::onnx
