#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#include "runtime/data/batch.h"
#include "runtime/models/blocks.h"
#include "runtime/models/model.h"
#include "runtime/ops/tokens.h"
#include "runtime/ops/upload.h"

// What it takes to write a new kind of block.
//
// Note [Parameters are paged]: at stage 3 a parameter has values only inside an operator that was given it
// (see Note [Demand paging]). So a block never reads a parameter's memory itself, and gives a large one to as
// few operators as it can, since even a view of it may cost a gather.
//
// Note [Padding is left out]: if each row is real tokens followed by padding, and no padding predicts a
// label, the pass is packed: its matrices hold only the real tokens. Otherwise the padding stays in, and is
// masked.
//
// Note [Deferred steps]: linear layers, dropout and residual sums only record their work in a Deferred. A
// norm or an activation that follows fuses that work into its own kernel. Any other block calls materialize()
// first.

namespace shardrun::models {

/// What the blocks of one forward pass share.
struct Pass {
  const std::vector<Parameter>* parameters = nullptr;
  /// Null in a recomputation, when the batch may be gone.
  const data::Batch* batch = nullptr;
  std::int64_t rows = 0;
  std::int64_t length = 0;
  bool training = false;
  bool recompute = false;
  /// [rows, 1, 1, length]: minus infinity at padding, else 0. Undefined when there is no padding.
  at::Tensor key_mask;
  /// On the host, [rows + 1]: each row's first token in the pass's matrices, and then the number of tokens.
  at::Tensor starts;
  /// When packed: the same in int32 on the device, and each token's position among the rows x length.
  at::Tensor device_starts;
  at::Tensor positions;
  /// Language models: the tokens that predict a label.
  at::Tensor labelled;
  /// See Note [One gradient for a tied embedding].
  std::shared_ptr<at::Tensor> tied_gradient;
  /// A language model's training pass: what the labelled positions predict. The last block may then give
  /// the loss, a scalar, in place of logits.
  at::Tensor labels;
  /// See Model::expect_loss_weight().
  double loss_weight = 1;
  /// See with_side(). A layer that needs its gradient uses it once.
  at::Tensor side;

  const at::Tensor& operator[](ParameterId id) const { return (*parameters)[id].tensor; }
  at::Tensor operator[](std::optional<ParameterId> id) const { return id ? (*this)[*id] : at::Tensor(); }
  c10::Device device() const { return parameters->front().tensor.device(); }
  c10::ScalarType dtype() const { return parameters->front().tensor.scalar_type(); }

  /// See Note [Padding is left out].
  bool is_packed() const { return positions.defined(); }
  bool has_unpacked_padding() const { return key_mask.defined() && !is_packed(); }
  std::int64_t start(std::int64_t row) const { return starts.const_data_ptr<std::int64_t>()[row]; }
  /// From the pass's tokens to all rows x length, with zeros for padding, and back.
  at::Tensor pad(const at::Tensor& tokens) const;
  at::Tensor pack(const at::Tensor& padded) const;
};

/// dropout(values x weight + bias) + residual, not yet computed. Each step is optional, but a bias needs a
/// weight.
struct Deferred {
  at::Tensor values;
  at::Tensor weight;
  /// As in LinearOptions.
  bool transposed = false;
  at::Tensor bias;
  double dropout = 0;
  at::Tensor residual;

  bool blends() const { return dropout > 0 || residual.defined(); }
};

/// Does the deferred work.
at::Tensor materialize(Deferred steps);

/// The size of the matrix between two blocks, for estimating a training pass's memory without running it.
struct Extent {
  std::int64_t rows = 0;
  std::int64_t length = 0;
  std::int64_t labelled = 0;
  c10::Device device = c10::kCPU;
  c10::ScalarType dtype = c10::kFloat;
  bool recompute = false;
  std::int64_t tokens = 0;
  std::int64_t width = 0;
  /// The most bytes that have entered and left any one block so far.
  std::int64_t widest = 0;
  /// The widths of all attention blocks so far, added up.
  std::int64_t attention_width = 0;

  std::int64_t numel() const { return tokens * width; }
  std::int64_t bytes() const { return numel() * static_cast<std::int64_t>(c10::elementSize(dtype)); }
};

/// A block's memory in bytes. Its input counts as its own if it keeps it; its output never does.
struct Footprint {
  /// From its forward pass until its backward pass.
  std::int64_t kept = 0;
  /// The most during either, with what it keeps and the gradients that enter and leave it.
  std::int64_t peak = 0;

  Footprint then(const Footprint& next) const { return {kept + next.kept, std::max(peak, kept + next.peak)}; }
};

struct Block {
  /// Adds the block's work to that of its input, so that they can be fused; see Note [Deferred steps].
  std::function<Deferred(Deferred input, const Pass& pass)> extend;
  /// Estimates the block's memory, and changes `extent` from that of its input to that of its output.
  std::function<Footprint(Extent& extent)> footprint;
  /// Of an activation that has a fused kernel.
  std::optional<ops::Curve> curve;

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const {
    return materialize(extend({input}, pass));
  }
};

/// Makes a block from its forward pass and its estimate of memory.
BlockPtr make_block(std::function<at::Tensor(const at::Tensor& input, const Pass& pass)> forward,
                    decltype(Block::footprint) footprint);
/// Makes a block that defers steps, or takes them over.
BlockPtr make_fusing_block(Block block);

/// Makes the tensor of a Parameter: it has its shape and requires a gradient, but holds no bytes.
at::Tensor without_values(c10::IntArrayRef shape, c10::Device device, c10::ScalarType dtype);

using ops::upload;

}  // namespace shardrun::models
