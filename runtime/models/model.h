#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "runtime/base/error.h"
#include "runtime/data/batch.h"
#include "runtime/models/origin.h"

namespace shardrun::models {

struct Parameter {
  /// As in transformers' state_dict. Tied weights are one parameter, under the name that is saved.
  std::string name;
  /// A contiguous leaf that requires a gradient, with its full shape, type and device, and a storage
  /// of its own that holds no bytes. The engine supplies the values.
  at::Tensor tensor;
  /// Whether the Trainer's optimizer applies weight decay to it.
  bool decays = true;
  Origin origin;
};

struct Output {
  /// The fp32 sum over the batch's loss terms.
  at::Tensor loss_sum;
  /// Outside training, except in regression: how many terms' likeliest class is the label (int64).
  at::Tensor correct;
  /// Outside training: a row for each loss term.
  at::Tensor logits;
};

/// The floating-point operations of the matmuls in a forward and a backward pass, without
/// recomputation.
struct Arithmetic {
  double per_token = 0;
  /// The task's head, which sees only what has a label.
  double per_loss_term = 0;
  /// Attention, for each query and key of one row. A causal mask is not taken to save any.
  double per_token_pair = 0;
};

/// What is unset is as in the model's generation_config.json.
struct Generation {
  std::optional<std::int64_t> max_length;
  std::optional<std::int64_t> beams;
  /// As decoder_start_token_id and forced_bos_token_id. They tell a multilingual model what language to
  /// write.
  std::optional<std::int64_t> start_id;
  std::optional<std::int64_t> forced_first_id;
};

class Model {
 public:
  virtual ~Model() = default;

  /// In the order of their first use in the forward pass.
  virtual const std::vector<Parameter>& parameters() const = 0;

  /// What the names of the body's parameters start with, such as "bert.".
  virtual std::string base_prefix() const = 0;

  /// Dropout draws from the device's default generator. The caller sets the gradient mode. The loss can
  /// be differentiated once, while the model lives; the batch is not needed for that.
  virtual Output forward(const data::Batch& batch, bool training) = 0;

  /// What the loss will be multiplied by in the backward pass. A model that makes some gradients ahead of
  /// that pass uses it to keep them in fp16's range; a wrong value costs only that.
  virtual void expect_loss_weight(double /*weight*/) {}

  /// Sequence to sequence: the ids that the model writes for each row. Throws InputError if it cannot.
  virtual std::vector<std::vector<std::int64_t>> generate(const data::Batch& /*batch*/,
                                                          const Generation& /*options*/) {
    throw InputError("this model cannot generate text");
  }

  /// An estimate of the most bytes alive at once in one training forward and backward pass, besides
  /// the parameters and their gradients. A masked language model is taken to predict 15% of the tokens.
  /// Outside training it is of a forward pass without gradients.
  virtual std::int64_t activation_bytes(std::int64_t rows, std::int64_t length, bool training) const = 0;

  /// For rows of up to `length` tokens.
  virtual Arithmetic arithmetic(std::int64_t length) const = 0;
};

}  // namespace shardrun::models
