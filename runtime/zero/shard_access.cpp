#include "runtime/zero/shard_access.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

#include "runtime/base/error.h"
#include "runtime/zero/dispatch/managed_storage.h"
#include "runtime/zero/rounds/plain_mode.h"
#include "runtime/zero/state/piece_gather.h"

namespace shardrun::zero {
namespace {

constexpr int kMaxSlots = 64;

}  // namespace

ShardAccess::ShardAccess(Context& context, StateArrays& arrays, Gradients& gradients)
    : context_(context), arrays_(arrays), gradients_(gradients) {}

bool ShardAccess::has_gradient(int parameter) {
  if (context_.layout.frozen(parameter)) return discarded(parameter);
  if (in_backward() || gradients_.empty()) return gradients_.used(parameter);
  if (versions_[kUsed] != gradients_.version()) ask_about_gradient(kUsed, parameter);
  return used_[parameter];
}

double ShardAccess::gradient_norm(int parameter, double order) {
  check_readable(parameter);
  const Request request = order == 1 ? kAbsoluteSums : order == 2 ? kSquares : kMaxima;
  if (versions_[request] != gradients_.version()) ask_about_gradient(request, parameter);
  return request == kSquares ? std::sqrt(norms_[request][parameter]) : norms_[request][parameter];
}

at::Tensor ShardAccess::gather(int parameter, const std::string& slot) {
  const PlainMode plain;
  const std::vector<std::string> slots = numbered_slots(parameter);
  const auto number = static_cast<int>(std::ranges::find(slots, slot) - slots.begin());
  const std::string& name = context_.parameters[parameter].name;
  if (number == std::ssize(slots)) throw InputError("the parameter {} has no state named {}", name, slot);
  wanted_ = kFirstGather + parameter * kMaxSlots + number;
  const auto forget = c10::make_scope_exit([this] { wanted_.reset(); });
  if (slot == kGradientSlot) {
    check_readable(parameter);
    ask_about_gradient(*wanted_, parameter);
  } else if (context_.owned.count == 1) {
    serve(*wanted_);
  } else {
    context_.rounds.read(*wanted_, /*after_passes=*/false, name);
  }
  return std::exchange(gathered_, {});
}

void ShardAccess::wait_for_passes() {
  if (in_backward() || std::exchange(after_last_pass_, true)) return;
  versions_.fill(std::nullopt);
}

void ShardAccess::ask_about_gradient(int request, int parameter) {
  wanted_ = request;
  const auto forget = c10::make_scope_exit([this] { wanted_.reset(); });
  context_.rounds.read(request, after_last_pass_, context_.parameters[parameter].name);
  versions_[kUsed] = gradients_.version();
  if (request < kFirstGather) versions_[request] = gradients_.version();
  passes_read_ = most_passes_;
  read_ahead_ = others_ahead_ && after_last_pass_;
}

void ShardAccess::check_readable(int parameter) const {
  const std::string& name = context_.parameters[parameter].name;
  if (in_backward()) {
    throw Error(
        "the gradient of {} is not whole during a backward pass, and has no graph; use it in the parameter's "
        "own hook, or afterwards",
        name);
  }
  if (!context_.layout.frozen(parameter)) return;
  throw Error(
      "the parameter {} is in no optimizer or needs no gradient, so none is kept for it. Give it to an "
      "optimizer, freeze it with "
      "requires_grad_(False), or use only the optimizer's parameters here",
      name);
}

std::vector<std::string> ShardAccess::numbered_slots(int parameter) const {
  std::vector<std::string> slots = arrays_.slots(parameter);
  slots.emplace_back(kGradientSlot);
  if (slots.size() > kMaxSlots) {
    throw Error("the optimizer keeps more than {} tensors for the parameter {}", kMaxSlots - 2,
                context_.parameters[parameter].name);
  }
  return slots;
}

void ShardAccess::serve(int request) {
  const int parameter = (request - kFirstGather) / kMaxSlots;
  const std::string slot = request < kFirstGather
                               ? kGradientSlot
                               : numbered_slots(parameter).at((request - kFirstGather) % kMaxSlots);
  at::Tensor piece;
  if (slot != kGradientSlot) {
    piece = arrays_.piece(parameter, slot);
  } else {
    const std::int64_t passes = gradients_.passes() - (gradients_.in_pass() ? 1 : 0);
    std::array<std::int64_t, 2> most{passes, wanted_ ? 0 : passes};
    context_.collectives.all_reduce(std::span(most), comm::Reduction::kMax);
    most_passes_ = most[0];
    others_ahead_ = most[1] > passes;
    used_ = gradients_.settle();
    if (request == kUsed) return;
    if (request < kFirstGather) {
      norms_[request] = sum_norms(static_cast<Request>(request), used_);
      return;
    }
    piece = used_[parameter] ? arrays_.piece(parameter, slot).div(gradients_.scale())
                             : at::zeros({place(parameter).numel});
  }
  at::Tensor whole = gather_pieces(context_, context_.layout, parameter, piece);
  if (wanted_ == request) gathered_ = std::move(whole);
}

std::vector<double> ShardAccess::sum_norms(Request request, const std::vector<bool>& used) {
  const auto count = std::ssize(used);
  const at::Tensor own =
      at::zeros({count}, at::TensorOptions(at::kDouble).device(arrays_.gradient->device()));
  for (int i = 0; i < count; ++i) {
    if (!used[i] || place(i).numel == 0) continue;
    const at::Tensor piece = arrays_.piece(i, kGradientSlot);
    if (request == kSquares) {
      ops::accumulate({}, piece, ops::Onto::kContent, own.narrow(0, i, 1));
    } else {
      own.select(0, i).copy_(request == kMaxima ? piece.abs().max() : piece.abs().sum(at::kDouble));
    }
  }
  const at::Tensor host = own.cpu().div(std::pow(gradients_.scale(), request == kSquares ? 2 : 1));
  std::vector<double> norms(host.const_data_ptr<double>(), host.const_data_ptr<double>() + count);
  if (context_.owned.count == 1) return norms;
  if (request != kMaxima) {
    context_.collectives.all_reduce(std::span(norms), comm::Reduction::kSum);
    return norms;
  }
  // A maximum would lose a NaN, so a second half says where there is one.
  for (int i = 0; i < count; ++i) norms.push_back(std::isnan(norms[i]) ? 1 : 0);
  context_.collectives.all_reduce(std::span(norms), comm::Reduction::kMax);
  for (int i = 0; i < count; ++i) {
    if (norms[count + i] != 0) norms[i] = std::numeric_limits<double>::quiet_NaN();
  }
  norms.resize(count);
  return norms;
}

bool ShardAccess::begin_edit(std::int64_t subject, std::int64_t values) {
  if (in_backward())
    throw Error("a gradient cannot be changed during the backward pass, except in the parameter's own hook");
  const PlainMode plain;
  gradients_.flush();
  context_.rounds.barrier(Barrier::kEdit);
  after_last_pass_ = false;
  const std::int64_t passes = gradients_.passes();
  std::array<std::int64_t, 7> most{subject, -subject, values,
                                   -values, passes,   -passes_read_.value_or(INT64_MAX)};
  const bool unchecked = context_.dtype == at::kHalf && checked_passes_ != passes;
  most[6] = unchecked ? 1 : 0;
  context_.collectives.all_reduce(std::span(most), comm::Reduction::kMax);
  if (most[0] != -most[1]) {
    throw Error(
        "the ranks make different changes to the gradients or the optimizer's state; all must make the same");
  }
  if (-most[5] < most[4]) {
    throw Error(
        "a rank read the gradient while another had further backward passes to make; use engine.backward(), "
        "and mark each rank's last pass with set_gradient_accumulation_boundary()");
  }
  if (most[6] != 0) {
    const std::vector<double> squares = gradient_squares();
    for (int i = 0; i < std::ssize(squares); ++i) {
      if (!std::isfinite(squares[i])) overflowed_.insert(i);
    }
    checked_passes_ = passes;
  }
  gradients_.wait_for_reductions();
  gradients_.rescale(1);
  return most[2] == -most[3];
}

at::Tensor ShardAccess::piece(int parameter, const std::string& slot) {
  const PlainMode plain;
  if (slot == kGradientSlot) {
    check_readable(parameter);
    gradients_.prepare_edit(parameter);
  } else {
    // The caller may change it in place.
    context_.release_state();
  }
  return arrays_.piece(parameter, slot);
}

void ShardAccess::store(int parameter, const std::string& slot, const at::Tensor& values) {
  const PlainMode plain;
  if (slot == kGradientSlot) {
    check_readable(parameter);
    gradients_.prepare_edit(parameter);
    gradients_.note_edit(parameter, /*used=*/true);
  } else {
    context_.release_state();
    frozen_changed_ = frozen_changed_ || context_.layout.frozen(parameter);
  }
  arrays_.store(parameter, slot, values);
}

void ShardAccess::remove(int parameter, const std::string& slot) {
  const PlainMode plain;
  if (slot != kGradientSlot) {
    context_.release_state();
  } else if (gradients_.reduced(context_.layout.unit_of(parameter))) {
    gradients_.note_edit(parameter, /*used=*/false);
    overflowed_.erase(parameter);
  } else {
    return;
  }
  arrays_.remove(parameter, slot);
}

void ShardAccess::assign(int parameter, const std::string& slot, const at::Tensor& values) {
  if (slot == kGradientSlot) check_readable(parameter);
  // The values may be those of a sharded parameter.
  const at::Tensor real = ManagedStorage::of(values) != nullptr ? values.detach().clone() : values;
  const PlainMode plain;
  at::Tensor flat = flat_parts(real).to(at::kFloat);
  if (!begin_edit(parameter, context_.shard.count > 1 ? digest(flat) : 0)) {
    flat =
        sum_over_ranks(flat, flat.numel(), context_.collectives, context_.device).div(context_.shard.count);
  }
  store(parameter, slot, flat.narrow(0, place(parameter).begin, place(parameter).numel).clone());
}

void ShardAccess::drop_gradients(std::span<const int> parameters) {
  std::vector<int> present;
  std::int64_t subject = 0;
  for (const int parameter : parameters) {
    if (discarded_.erase(parameter) > 0 || !has_gradient(parameter)) continue;
    present.push_back(parameter);
    subject -= (std::int64_t{parameter} + 1) * (parameter + 1);
  }
  if (!present.empty()) begin_edit(subject, 0);
  for (const int parameter : present) remove(parameter, kGradientSlot);
}

at::Tensor ShardAccess::gather(int parameter, const at::Tensor& piece) {
  begin_edit(parameter, 0);
  const PlainMode plain;
  return gather_pieces(context_, context_.layout, parameter, piece);
}

void ShardAccess::end_backward() {
  after_last_pass_ = false;
  passes_read_.reset();
  if (!std::exchange(read_ahead_, false)) return;
  throw Error(
      "this rank alone read the gradient after a pass that was marked as the step's last, and so got what "
      "the "
      "other ranks had after their further ones. Read it on all ranks, or mark only the last pass");
}

void ShardAccess::end_step() {
  after_last_pass_ = read_ahead_ = false;
  passes_read_.reset();
  checked_passes_ = gradients_.passes();
  overflowed_.clear();
  discarded_.clear();
}

}  // namespace shardrun::zero
