#include "runtime/zero/gradients/gradients.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include <ATen/ops/zeros.h>

#include "runtime/base/profile.h"
#include "runtime/zero/rounds/plain_mode.h"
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

void Gradients::begin_backward(bool last_of_step, bool wait_for_readers) {
  last_of_step_ = last_of_step;
  wait_for_readers_ = wait_for_readers;
  armed_ = true;
  reached_ = false;
  std::ranges::fill(arrived_, 0);
}

void Gradients::prepare_to_add() {
  if (std::exchange(armed_, false)) {
    // Elsewhere a gradient reaches the sums only in a round, which comes after any read.
    if (wait_for_readers_ && accumulates_locally() && !empty()) context_.rounds.begin_backward();
    in_pass_ = reached_ = true;
    used_before_pass_ = used_;
    ++passes_;
  }
  rescale(scale_);
  ++version_;
}

void Gradients::add(int parameter, const at::Tensor& gradient) {
  const profile::Span span(profile::Part::kReduction, "take gradient");
  const int unit = context_.layout.unit_of(parameter);
  prepare_to_add();
  store(parameter,
        flat_parts(gradient.is_sparse() ? gradient.to_dense() : gradient).to(context_.dtype_of(unit)));
  used_[parameter] = true;
  std::erase(open_, unit);
  open_.push_back(unit);

  const bool complete = ++arrived_[unit] % context_.unit(unit).parameters.size() == 0;
  if (reducing() && complete) context_.rounds.reduce(unit);
  if (!accumulates_locally() && open_.size() > kMaxOpen) context_.rounds.reduce(open_.front());
}

bool Gradients::add_rows(int parameter, std::span<const std::int64_t> indices, const at::Tensor& values) {
  if (rows() == nullptr || !RowSelection::suits(context_, parameter, std::ssize(indices))) return false;
  prepare_to_add();
  rows()->add(context_.layout.unit_of(parameter), {indices.begin(), indices.end()}, values);
  used_[parameter] = true;
  return true;
}

void Gradients::end_backward() {
  if (reducing()) flush();
  abandon_backward();
}

void Gradients::flush() {
  while (!open_.empty()) context_.rounds.reduce(std::ranges::max(open_));
  if (rows() == nullptr) return;
  while (const std::optional<int> unit = rows()->waiting()) context_.rounds.reduce_rows(*unit);
}

void Gradients::reduce(int unit) {
  const profile::Span span(profile::Part::kReduction, "reduce");
  const c10::StreamGuard guard = use_gradient_stream();
  rescale(scale_);
  wait(unit);
  start_reduction(unit, squares_.narrow(0, unit, 1).zero_());
  reduced_[unit] = true;
  edited_.erase(unit);
  ++version_;
  std::erase(open_, unit);
}

void Gradients::reduce_rows(int unit) {
  const profile::Span span(profile::Part::kReduction, "reduce rows");
  const c10::StreamGuard guard = use_gradient_stream();
  rescale(scale_);
  wait(unit);
  rows()->reduce(unit, reduced_[unit] ? ops::Onto::kContent : ops::Onto::kZeros, squares_.narrow(0, unit, 1));
  reduced_[unit] = true;
  edited_.erase(unit);
  ++version_;
}

void Gradients::wait_for_reductions() {
  {
    const c10::StreamGuard guard = use_gradient_stream();
    wait_all();
  }
  if (comm::current_stream(context_.device) != gradient_stream_)
    comm::StreamEvent(gradient_stream_).block_current_stream();
}

double Gradients::finish() {
  const profile::Span span(profile::Part::kReduction, "wait for reductions");
  TORCH_CHECK(open_.empty(), "the gradient was read before its last reduction");
  const c10::StreamGuard guard = use_gradient_stream();
  wait_all();
  for (const int unit : std::exchange(edited_, {})) {
    const Unit& extent = context_.unit(unit);
    const std::int64_t begin = context_.shard.begin_in_unit(extent) - context_.owned.begin_in_unit(extent);
    const at::Tensor shard =
        sums().load(context_.owned_range(unit)).narrow(0, begin, context_.shard.numel(extent));
    const at::Tensor total = at::zeros({1}, shard.options().dtype(at::kDouble));
    ops::accumulate({}, shard, ops::Onto::kContent, total);
    squares_.narrow(0, unit, 1).copy_(total);
  }
  const at::Tensor squares = squares_.cpu();
  const auto* first = squares.const_data_ptr<double>();
  return std::accumulate(first, first + squares.numel(), 0.0);
}

bool Gradients::empty() const {
  return std::ranges::none_of(used_, std::identity()) && std::ranges::none_of(reduced_, std::identity());
}

void Gradients::reset() {
  for (int unit = 0; unit < context_.layout.unit_count(); ++unit) {
    if (reduced_[unit] && (rows() == nullptr || !rows()->tracks(unit)))
      sums().discard(context_.owned_range(unit));
  }
  squares_.zero_();
  used_.assign(used_.size(), false);
  reduced_.assign(reduced_.size(), false);
  edited_.clear();
  if (passes_ > 0) passes_before_ = std::exchange(passes_, 0);
  held_scale_ = scale_;
  ++version_;
}

std::vector<bool> Gradients::settle() {
  const std::size_t count = used_.size();
  const std::vector<bool>& finished = in_pass_ ? used_before_pass_ : used_;
  std::vector<std::int64_t> flags(finished.begin(), finished.end());
  for (int unit = 0; unit < context_.layout.unit_count(); ++unit)
    flags.push_back(!in_pass_ && open(unit) ? 1 : 0);
  context_.collectives.all_reduce(std::span(flags), comm::Reduction::kMax);
  for (int unit = 0; unit < context_.layout.unit_count(); ++unit) {
    if (flags[count + unit] != 0) reduce(unit);
  }
  wait_for_reductions();
  return {flags.begin(), flags.begin() + static_cast<std::ptrdiff_t>(count)};
}

void Gradients::set_scale(double scale) {
  scale_ = scale;
  if (empty()) held_scale_ = scale;
}

void Gradients::rescale(double scale) {
  if (scale == held_scale_) return;
  const PlainMode plain;
  wait_for_reductions();
  for (int unit = 0; unit < context_.layout.unit_count(); ++unit) {
    if (!reduced_[unit]) continue;
    const offload::Range range = context_.owned_range(unit);
    at::Tensor values = sums().load(range);
    sums().store(range,
                 scale < held_scale_ ? values.div_(held_scale_ / scale) : values.mul_(scale / held_scale_));
    edited_.insert(unit);
  }
  held_scale_ = scale;
}

void Gradients::prepare_edit(int parameter) {
  const int unit = context_.layout.unit_of(parameter);
  if (reduced_[unit]) return;
  const offload::Range range = context_.owned_range(unit);
  sums().store(range, sums().blank(range).zero_());
  reduced_[unit] = true;
}

void Gradients::note_edit(int parameter, bool used) {
  const int unit = context_.layout.unit_of(parameter);
  if (rows() != nullptr) rows()->forget(unit);
  edited_.insert(unit);
  used_[parameter] = used;
  ++version_;
}

c10::StreamGuard Gradients::use_gradient_stream() const {
  const c10::Stream current = comm::current_stream(context_.device);
  if (current != gradient_stream_) comm::StreamEvent(current).block(gradient_stream_);
  return c10::StreamGuard(gradient_stream_);
}

bool Gradients::open(int unit) const { return std::ranges::find(open_, unit) != open_.end(); }

}  // namespace shardrun::zero
