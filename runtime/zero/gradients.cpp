#include "runtime/zero/gradients.h"

#include <algorithm>
#include <numeric>

#include <ATen/ops/zeros.h>

namespace shardrun::zero {
namespace {

/// Bounds the buckets' memory when unused parameters keep units from completing.
constexpr std::size_t kMaxOpen = 4;

}  // namespace

Gradients::Gradients(Context& context)
    : context_(context),
      squares_(at::zeros({context.layout.unit_count()}, context.options(at::kDouble))),
      used_(context.parameters.size()),
      reduced_(context.layout.units().size()),
      trainable_(context.layout.units().size()) {
  for (std::size_t i = 0; i < context.parameters.size(); ++i) {
    if (context.parameters[i].tensor.requires_grad()) ++trainable_[context.layout.placements()[i].unit];
  }
}

void Gradients::begin_backward(bool last_of_step) {
  reducing_ = last_of_step || !accumulates_locally();
  arrived_.assign(trainable_.size(), 0);
}

void Gradients::add(int parameter, const at::Tensor& gradient) {
  const int unit = context_.layout.placements()[parameter].unit;
  store(parameter, (gradient.is_sparse() ? gradient.to_dense() : gradient).contiguous().view(-1));
  used_[parameter] = true;
  std::erase(open_, unit);
  open_.push_back(unit);

  const bool complete = ++arrived_[unit] % trainable_[unit] == 0;
  if (reducing_ && complete) context_.rounds.reduce(unit);
  if (!accumulates_locally() && open_.size() > kMaxOpen) context_.rounds.reduce(open_.front());
}

void Gradients::end_backward() {
  while (reducing_ && !open_.empty()) context_.rounds.reduce(std::ranges::max(open_));
}

void Gradients::reduce(int unit) {
  wait(unit);
  start_reduction(unit, squares_.narrow(0, unit, 1).zero_());
  reduced_[unit] = true;
  std::erase(open_, unit);
}

double Gradients::finish() {
  TORCH_CHECK(open_.empty(), "a step began without a backward pass marked as its last");
  wait_all();
  const at::Tensor squares = squares_.cpu();
  const auto* first = squares.const_data_ptr<double>();
  return std::accumulate(first, first + squares.numel(), 0.0);
}

void Gradients::reset() {
  squares_.zero_();
  used_.assign(used_.size(), false);
  reduced_.assign(reduced_.size(), false);
}

bool Gradients::open(int unit) const { return std::ranges::find(open_, unit) != open_.end(); }

}  // namespace shardrun::zero
