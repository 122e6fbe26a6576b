#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/onnx/prepare/flat_graph.h"

namespace shardrun::onnx {

/// PyTorch's exporters keep one tensor for all the parameters that happen to be equal, as a new model's
/// biases and norms are, and the newer one drops a bias of zeros. That suits inference, but would tie them
/// in training. This gives each its own initializer again; the graph still computes the same.
void separate_merged_weights(Graph& graph);

/// The stored tensors that training should change, in the file's order. A graph does not say which those
/// are, so this goes by the exporter's list if there is one, and then by names, values and uses;
/// docs/onnx.md has the rules. `declared` is the document's.
std::vector<std::string> find_weights(const FlatGraph& graph, const std::map<std::string, bool>& declared);

/// Gives each named weight a link to its parameter. A copy that an exporter made of a weight, in order to
/// transpose it, gets the original's; so does the copy of an embedding in an output layer, if
/// `tie_embeddings`.
void link_weights(const FlatGraph& graph, const std::vector<std::string>& names, bool tie_embeddings);

}  // namespace shardrun::onnx
