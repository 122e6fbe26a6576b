#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/data/model_facts.h"
#include "runtime/onnx/prepare/flat_graph.h"

namespace shardrun::onnx {

/// What an input is given from a batch.
enum class Feed { kIds, kMask, kTypes, kPositions, kLengths, kFeatures, kEmptyCache, kFalse };

struct Input {
  Feed feed{};
  ValueInfo info;
};

/// How a batch goes into a graph.
struct Signature {
  std::vector<Input> inputs;
  /// Unless it is 0, the graph takes no other size.
  std::int64_t fixed_rows = 0;
  std::int64_t fixed_length = 0;

  /// Null if there is none.
  const ValueInfo* find(Feed feed) const;
  /// The input of ids, or else of features.
  const ValueInfo& main() const;
};

/// The output that the loss is about: the logits, or else the first that could be logits or hidden states.
const ValueInfo& main_output(const Graph& graph);

/// Works out what to feed each input, from its name, type and rank. Throws InputError if one that is used
/// cannot be fed.
Signature signature_of(const Graph& graph, const FlatGraph& flat);

/// The embedding that an input's values are looked up in, if there is one.
TensorPtr embedding_for(const ValueInfo* input, const FlatGraph& flat, const Wiring& wiring);

/// What the inputs and the linked weights say about the rows that a graph takes.
data::ModelFacts facts_of(const Signature& signature, const FlatGraph& flat);

}  // namespace shardrun::onnx
