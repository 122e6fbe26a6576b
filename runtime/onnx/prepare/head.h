#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "runtime/config/model_config.h"
#include "runtime/onnx/prepare/signature.h"

namespace shardrun::onnx {

/// A float value of a graph: [batch, width], or with `per_token` [batch, length, width].
struct Features {
  std::string name;
  std::int64_t width = 0;
  bool per_token = false;
};

struct HeadOptions {
  std::int64_t outputs = 0;
  config::Pooling pooling{};
  std::uint64_t seed = 0;
  /// Marks the padding where the graph takes no mask.
  std::int64_t pad_id = 0;
};

/// Appends a pooling and a new linear layer, as nodes that any opset has. Their logits become the first
/// output.
void add_head(Graph& graph, const Signature& signature, const Features& features, const HeadOptions& options);

/// If an output of [batch, classes] is that of a linear layer and nothing else reads it, removes both, and
/// returns the layer's input.
std::optional<Features> remove_last_layer(Graph& graph, const std::string& output);

}  // namespace shardrun::onnx
