#pragma once

#include <map>
#include <vector>

#include "runtime/zero/state/changes.h"

namespace shardrun::zero {

// Note [Masters under writes]
// A program sees a 16-bit weight, behind which stands a more precise master. An in-place operator therefore
// computes on the master (dispatch/exact_writes.h). A copy of the weight is rounded, though, and a program
// may write it back, as when it has validated with averaged weights. So the masters that a write displaces
// are kept on the host until the next update, and a rounded value that comes back stands for its master.

/// Applies writes to the pieces of the masters that this rank owns.
class DisplacedMasters {
 public:
  explicit DisplacedMasters(c10::ScalarType compute_type) : compute_type_(compute_type) {}

  /// Returns `master`, which starts at element `begin` of the parameter, as the change leaves it.
  at::Tensor apply(int parameter, std::int64_t begin, const at::Tensor& master, const Change& change);
  /// A backward pass uses the weights as they are. What a program changed just before, as SAM and adversarial
  /// training do, it is likely to undo.
  void note_pass();
  void clear() { displaced_.clear(); }

 private:
  struct Displaced {
    at::Tensor values;
    /// Other values were copied over these, or a pass has used what was computed from them.
    bool expected_back;
  };

  at::Tensor recover(const std::vector<Displaced>& earlier, const at::Tensor& master,
                     const at::Tensor& written) const;

  c10::ScalarType compute_type_;
  /// By parameter: the first since the last update, and the latest.
  std::map<int, std::vector<Displaced>> displaced_;
};

}  // namespace shardrun::zero
