#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "runtime/onnx/prepare/signature.h"
#include "runtime/onnx/program/program.h"

namespace shardrun::models {
class Model;
struct BuildOptions;
}  // namespace shardrun::models

namespace shardrun::onnx {

/// A graph that is ready to run on batches.
struct CompiledGraph {
  Program program;
  Signature signature;
  /// The tensor of each parameter, with its link.
  std::map<std::string, TensorPtr> weights;
  /// Of the program's only result, in a trial run.
  Shape output_shape;
};

/// The shape of the result for a batch of that size, which costs little since no weight is read. Throws an
/// InputError that names the node which fails, or says that the result is not of floats.
Shape try_graph(const CompiledGraph& graph, std::int64_t rows, std::int64_t length);

/// The graph's logits under the task's loss. Allocates no weights. Its activation_bytes() makes a trial run,
/// and throws as try_graph() does.
std::unique_ptr<models::Model> build(const CompiledGraph& graph, const models::BuildOptions& options);

}  // namespace shardrun::onnx
