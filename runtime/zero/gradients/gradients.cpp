#include "runtime/zero/gradients/gradients.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include <ATen/ops/zeros.h>

#include "runtime/base/profile.h"
#include "runtime/zero/state/row_selection.h"

namespace shardrun::zero {
namespace {

/// Bounds the buckets' memory when unused parameters keep units from completing.
constexpr std::size_t kMaxOpen = 4;

}  // namespace

Gradients::Gradients(Context& context)
    : context_(context),
      gradient_stream_(comm::current_stream(context.device)),
      squares_(at::zeros({context.layout.unit_count()}, context.options(at::kDouble))),
      used_(context.parameters.size()),
      reduced_(context.layout.units().size()),
      arrived_(context.layout.units().size()) {}

void Gradients::begin_backward(bool last_of_step) {
  last_of_step_ = last_of_step;
  std::ranges::fill(arrived_, 0);
}

void Gradients::add(int parameter, const at::Tensor& gradient) {
  const profile::Span span(profile::Part::kReduction, "take gradient");
  const int unit = context_.layout.unit_of(parameter);
  store(parameter, (gradient.is_sparse() ? gradient.to_dense() : gradient).contiguous().view(-1));
  used_[parameter] = true;
  std::erase(open_, unit);
  open_.push_back(unit);

  const bool complete = ++arrived_[unit] % context_.unit(unit).parameters.size() == 0;
  if (reducing() && complete) context_.rounds.reduce(unit);
  if (!accumulates_locally() && open_.size() > kMaxOpen) context_.rounds.reduce(open_.front());
}

bool Gradients::add_rows(int parameter, std::span<const std::int64_t> indices, const at::Tensor& values) {
  if (rows() == nullptr || !RowSelection::suits(context_, parameter, std::ssize(indices))) return false;
  rows()->add(context_.layout.unit_of(parameter), {indices.begin(), indices.end()}, values);
  used_[parameter] = true;
  return true;
}

void Gradients::end_backward() {
  if (reducing()) flush();
  last_of_step_ = false;
}

void Gradients::flush() {
  while (!open_.empty()) context_.rounds.reduce(std::ranges::max(open_));
  if (rows() == nullptr) return;
  while (const std::optional<int> unit = rows()->waiting()) context_.rounds.reduce_rows(*unit);
}

void Gradients::reduce(int unit) {
  const profile::Span span(profile::Part::kReduction, "reduce");
  const c10::StreamGuard guard = use_gradient_stream();
  wait(unit);
  start_reduction(unit, squares_.narrow(0, unit, 1).zero_());
  reduced_[unit] = true;
  std::erase(open_, unit);
}

void Gradients::reduce_rows(int unit) {
  const profile::Span span(profile::Part::kReduction, "reduce rows");
  const c10::StreamGuard guard = use_gradient_stream();
  wait(unit);
  rows()->reduce(unit, reduced_[unit] ? ops::Onto::kContent : ops::Onto::kZeros, squares_.narrow(0, unit, 1));
  reduced_[unit] = true;
}

double Gradients::finish() {
  const profile::Span span(profile::Part::kReduction, "wait for reductions");
  TORCH_CHECK(open_.empty(), "the gradient was read before its last reduction");
  const c10::StreamGuard guard = use_gradient_stream();
  wait_all();
  const at::Tensor squares = squares_.cpu();
  const auto* first = squares.const_data_ptr<double>();
  return std::accumulate(first, first + squares.numel(), 0.0);
}

bool Gradients::empty() const {
  return std::ranges::none_of(used_, std::identity()) && std::ranges::none_of(reduced_, std::identity());
}

void Gradients::reset() {
  squares_.zero_();
  used_.assign(used_.size(), false);
  reduced_.assign(reduced_.size(), false);
}

c10::StreamGuard Gradients::use_gradient_stream() const {
  const c10::Stream current = comm::current_stream(context_.device);
  if (current != gradient_stream_) comm::StreamEvent(current).block(gradient_stream_);
  return c10::StreamGuard(gradient_stream_);
}

bool Gradients::open(int unit) const { return std::ranges::find(open_, unit) != open_.end(); }

}  // namespace shardrun::zero
