#pragma once

#include <string>
#include <string_view>

#include "runtime/onnx/file/document.h"

// What exporters' names say about the model that a graph came from.

namespace shardrun::onnx {

/// Whether an exporter made the name up, as with "onnx::MatMul_375" or "1203", but not
/// "encoder.dense.weight".
bool is_generated(std::string_view name);

/// These two split "encoder.dense.weight" into "encoder.dense" and "weight". The second is in lower case.
std::string owner_of(std::string_view name);
std::string leaf_of(std::string_view name);

/// The dotted path of the module that a node came from; empty if the exporter left no trace of it.
std::string module_of(const Node& node);

/// What PyTorch would call the parameter that is this input of the node.
std::string usual_leaf(const Node& node, std::size_t input);

/// Whether the name has the word, in any letter case.
bool mentions(std::string_view name, std::string_view word);

}  // namespace shardrun::onnx
