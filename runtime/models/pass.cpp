#include "runtime/models/pass.h"

#include <limits>

#include <c10/core/GradMode.h>

namespace shardrun::models {
namespace {

at::Tensor key_mask(const data::Batch& batch, const BuildOptions& options) {
  if (batch.attention_mask.empty()) return {};
  std::vector<float> mask(batch.attention_mask.size(), 0);
  for (std::int64_t i = 0; i < std::ssize(mask); ++i) {
    if (batch.attention_mask[i] == 0) mask[i] = -std::numeric_limits<float>::infinity();
  }
  return upload(mask, options.device).view({batch.rows, 1, 1, batch.length});
}

/// See Pass::plain_padding.
bool has_plain_padding(const data::Batch& batch, const std::vector<std::int64_t>& labelled) {
  const std::vector<std::int64_t>& real = batch.attention_mask;
  if (real.empty()) return true;
  for (std::int64_t i = 0; i < std::ssize(real); ++i) {
    if (i % batch.length == 0 ? real[i] == 0 : real[i] != 0 && real[i - 1] == 0) return false;
  }
  return std::ranges::all_of(labelled, [&](std::int64_t position) { return real[position] != 0; });
}

}  // namespace

Pass make_pass(const std::vector<Parameter>& parameters, const BuildOptions& options,
               const data::Batch& batch, const std::vector<std::int64_t>& labelled, bool training) {
  return {.parameters = &parameters,
          .batch = &batch,
          .rows = batch.rows,
          .length = batch.length,
          .training = training,
          .recompute = options.gradient_checkpointing && c10::GradMode::is_enabled(),
          .key_mask = key_mask(batch, options),
          .plain_padding = has_plain_padding(batch, labelled),
          .labelled = upload(labelled, options.device),
          .tied_gradient = std::make_shared<at::Tensor>()};
}

}  // namespace shardrun::models
