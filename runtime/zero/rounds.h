#pragma once

#include <cstdint>
#include <functional>

namespace shardrun::comm {
class Collectives;
}

namespace shardrun::zero {

// Note [Rounds]
// Ranks may take different paths through a model, or have no data at all, yet must make the same
// collectives in the same order. So a rank never starts one on its own. It posts its next need as a
// position in one agreed order (gathers forward, then gathers and reductions backward, then the end of
// the pass), and all ranks serve the earliest. A rank whose need was not served posts it again.
// Rounds follow program order, never timing, so runs repeat exactly.
class Rounds {
 public:
  /// What every rank does when a need is served.
  struct Services {
    std::function<void(int unit)> gather;
    std::function<void(int unit)> reduce;
  };

  Rounds(comm::Collectives& collectives, int unit_count, Services services);

  /// Each blocks until its need has been served, serving other ranks' meanwhile.
  void gather(int unit);
  void reduce(int unit);
  void end_pass();

  /// Lasts until the end of the pass.
  void begin_backward() { backward_ = true; }
  bool backward() const { return backward_; }

 private:
  enum class Kind { kGather, kReduce, kEnd };
  struct Need {
    Kind kind;
    int unit = 0;
    bool operator==(const Need&) const = default;
  };

  std::int64_t position_of(Need need) const;
  Need need_at(std::int64_t position) const;
  void serve_until(Need need);

  comm::Collectives& collectives_;
  int unit_count_;
  Services services_;
  bool backward_ = false;
};

}  // namespace shardrun::zero
