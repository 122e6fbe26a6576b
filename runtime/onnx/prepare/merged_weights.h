#pragma once

#include "runtime/onnx/file/document.h"

namespace shardrun::onnx {

/// PyTorch's exporters keep one tensor for all the parameters that happen to be equal, as a new model's
/// biases and norms are, and the newer one drops a bias of zeros. That suits inference, but would tie them
/// in training. This gives each its own initializer again; the graph still computes the same.
void separate_merged_weights(Graph& graph);

}  // namespace shardrun::onnx
