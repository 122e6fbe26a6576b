#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "runtime/zero/gradients/gradients.h"
#include "runtime/zero/state/state_arrays.h"

namespace shardrun::zero {

// Note [Access to the shards]
// A program may read and change its gradients and its optimizer's state, though no rank has them whole.
//   - Any rank may read alone. It posts the read, and the others supply their pieces or their parts of a norm
//     when a round serves it. That comes before any rank's next pass, unless the reader is known to have
//     made its last. It then comes once all ranks have made theirs, since some may make more.
//   - All ranks change together, after a barrier, each in its own piece. The sums are unscaled first, so that
//     the pieces are those of the true gradient.

/// Reads and changes the slots of one parameter at a time. Tensors are flat and fp32.
class ShardAccess {
 public:
  ShardAccess(Context& context, StateArrays& arrays, Gradients& gradients);

  /// These are for any rank, alone or not. The gradient is the unscaled mean over the ranks.
  bool has_gradient(int parameter);
  /// `order` is 1, 2 or infinity. All parameters' norms are found at once, and nothing is gathered.
  double gradient_norm(int parameter, double order);
  at::Tensor gather(int parameter, const std::string& slot);
  /// This rank has made its last pass, so its reads wait until every rank has.
  void wait_for_passes();

  /// A barrier, after which the calls below may follow on all ranks. It throws unless all give the same
  /// `subject`, and returns whether they gave the same `values`.
  bool begin_edit(std::int64_t subject, std::int64_t values);
  /// Where this rank's piece lies in the parameter.
  Piece place(int parameter) const { return context_.layout.piece(parameter, context_.owned); }
  /// See StateArrays. A gradient that is stored exists from then on, and one that is removed does not.
  at::Tensor piece(int parameter, const std::string& slot);
  void store(int parameter, const std::string& slot, const at::Tensor& values);
  void remove(int parameter, const std::string& slot);

  /// These begin their own edit. assign() sets a slot to the mean of the ranks' whole `values`.
  void assign(int parameter, const std::string& slot, const at::Tensor& values);
  void drop_gradients(std::span<const int> parameters);
  /// Gathers any values that are cut as the parameter is.
  at::Tensor gather(int parameter, const at::Tensor& piece);

  /// Returns each parameter's sum of squares of the gradient, or 0. Every rank calls it, after a barrier.
  std::vector<double> gradient_squares() { return sum_norms(Request::kSquares, gradients_.settle()); }
  /// Whether the fp16 gradient overflowed before the program changed it, as by clamping.
  bool overflowed(int parameter) const { return overflowed_.contains(parameter); }

  /// The engine's calls. It serves a round, ends a pass and a step, and had nowhere to keep a gradient.
  void serve(int request);
  void end_backward();
  void end_step();
  void note_discarded(int parameter) { discarded_.insert(parameter); }
  /// Whether a frozen weight has been stored since the last call.
  bool take_frozen_changed() { return std::exchange(frozen_changed_, false); }
  bool discarded(int parameter) const { return discarded_.contains(parameter); }

 private:
  /// The numbers from kFirstGather on stand for one slot of one parameter.
  enum Request : std::uint8_t { kUsed, kAbsoluteSums, kSquares, kMaxima, kFirstGather };

  bool in_backward() const { return context_.rounds.all().backward(); }
  void ask_about_gradient(int request, int parameter);
  void check_readable(int parameter) const;
  std::vector<std::string> numbered_slots(int parameter) const;
  std::vector<double> sum_norms(Request request, const std::vector<bool>& used);

  Context& context_;
  StateArrays& arrays_;
  Gradients& gradients_;

  /// What the latest rounds have served, and the gradient's version when this rank asked.
  std::vector<bool> used_;
  std::array<std::vector<double>, kFirstGather> norms_;
  std::array<std::optional<std::int64_t>, kFirstGather> versions_;
  std::optional<int> wanted_;
  at::Tensor gathered_;

  bool frozen_changed_ = false;
  bool after_last_pass_ = false;
  /// The most passes that any rank had made at the latest read, and at this rank's latest since its own pass.
  std::int64_t most_passes_ = 0;
  std::optional<std::int64_t> passes_read_;
  /// This rank's latest read waited for ranks that made further passes and did not read.
  bool read_ahead_ = false;
  bool others_ahead_ = false;
  /// Found at the first edit after a pass.
  std::set<int> overflowed_;
  std::int64_t checked_passes_ = 0;
  std::set<int> discarded_;
};

}  // namespace shardrun::zero
