#include "runtime/models/pass.h"

#include <limits>

#include <c10/core/GradMode.h>

#include "runtime/models/autograd.h"

namespace shardrun::models {
namespace {

at::Tensor key_mask(const data::Batch& batch, c10::Device device) {
  std::vector<float> mask(batch.attention_mask.size(), 0);
  for (std::int64_t i = 0; i < std::ssize(mask); ++i) {
    if (batch.attention_mask[i] == 0) mask[i] = -std::numeric_limits<float>::infinity();
  }
  return upload(mask, device).view({batch.rows, 1, 1, batch.length});
}

/// See Note [Padding is left out].
bool can_pack(const data::Batch& batch, const std::vector<std::int64_t>& labelled) {
  const std::vector<std::int64_t>& real = batch.attention_mask;
  for (std::int64_t i = 0; i < std::ssize(real); ++i) {
    if (i % batch.length == 0 ? real[i] == 0 : real[i] != 0 && real[i - 1] == 0) return false;
  }
  return std::ranges::all_of(labelled, [&](std::int64_t position) { return real[position] != 0; });
}

}  // namespace

Pass make_pass(const std::vector<Parameter>& parameters, const BuildOptions& options,
               const data::Batch& batch, const std::vector<std::int64_t>& labelled, bool training) {
  const bool padded = std::ranges::count(batch.attention_mask, 0) > 0;
  const bool packed = padded && can_pack(batch, labelled);
  std::vector<std::int64_t> starts;
  std::vector<std::int64_t> positions;
  for (std::int64_t i = 0; i < batch.rows * batch.length; ++i) {
    if (i % batch.length == 0) starts.push_back(std::ssize(positions));
    if (!packed || batch.attention_mask[i] != 0) positions.push_back(i);
  }
  starts.push_back(std::ssize(positions));
  std::vector<std::int64_t> labelled_tokens = labelled;
  for (std::int64_t& token : labelled_tokens) token = starts[token / batch.length] + token % batch.length;

  return {.parameters = &parameters,
          .batch = &batch,
          .rows = batch.rows,
          .length = batch.length,
          .training = training,
          .recompute = options.gradient_checkpointing && c10::GradMode::is_enabled(),
          .key_mask = padded ? key_mask(batch, options.device) : at::Tensor(),
          .starts = upload(starts, c10::kCPU),
          .device_starts = packed ? upload(starts, options.device).to(c10::kInt) : at::Tensor(),
          .positions = packed ? upload(positions, options.device) : at::Tensor(),
          .labelled = upload(labelled_tokens, options.device),
          .tied_gradient = std::make_shared<at::Tensor>()};
}

at::Tensor Pass::pad(const at::Tensor& tokens) const {
  if (!is_packed()) return tokens;
  std::vector<std::int64_t> shape = tokens.sizes().vec();
  shape.front() = rows * length;
  // index_copy_() would keep the tokens for its backward pass.
  return differentiable({tokens}, [&] {
    return Step{tokens.new_zeros(shape).index_copy_(0, positions, tokens),
                [real = positions](const at::Tensor& gradient) {
                  return std::vector{gradient.index_select(0, real)};
                }};
  });
}

at::Tensor Pass::pack(const at::Tensor& padded) const {
  return is_packed() ? padded.index_select(0, positions) : padded;
}

}  // namespace shardrun::models
