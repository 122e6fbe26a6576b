#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace shardrun::comm {
class Collectives;
}

namespace shardrun::zero {

/// A call that every rank must make before any goes on.
enum class Barrier { kCreate, kStep, kDiscard, kRead, kWrite, kSave, kLoad, kExplicit, kClose, kExit };

/// A collective, or a message, of the user's own.
struct UserCollective {
  /// The same on the ranks that take part, and on no other.
  std::uint64_t group_id = 0;
  int group_size = 0;
  /// A send or a receive, which may not block.
  bool message = false;
};

// Note [Rounds]
// Ranks may take different paths through a model, or have no data at all, yet must make the same
// collectives in the same order. So a rank never starts one on its own. It posts its next need as a
// position in one agreed order, and all ranks serve the earliest. A rank whose need was not served posts it
// again. The order is:
//   1. gathers in a forward pass, then gathers and reductions in a backward pass, and then
//      the reductions of single rows;
//   2. the end of a pass, which only keeps ranks abreast, since those further on pass it too;
//   3. a write to a parameter, so late that ranks which make the same write are served together;
//   4. a collective of the user's own, once all its members are there;
//   5. a barrier, which must be the same one on all ranks.
// Rounds follow program order, never timing, so runs repeat exactly. The engines of one process share
// them, since one rank may be in one model while another is in a second.
class Rounds {
 public:
  /// What every rank does when a need is served.
  struct Services {
    std::function<void(int unit)> gather;
    std::function<void(int unit)> gather_rows;
    std::function<void(int unit)> reduce;
    std::function<void(int unit)> reduce_rows;
    std::function<void()> end_pass;
    std::function<void(int parameter)> write;
  };

  /// One engine's part in the rounds. All ranks join and leave between the same two rounds.
  class Participant {
   public:
    Participant(Rounds& rounds, Services services);
    Participant(const Participant&) = delete;
    Participant& operator=(const Participant&) = delete;
    ~Participant();

    /// Each blocks until its need has been served, serving other ranks' meanwhile. `name` is of a
    /// parameter, for errors.
    void gather(int unit, std::string_view name);
    /// Not in a backward pass.
    void gather_rows(int unit, std::string_view name);
    void reduce(int unit);
    void reduce_rows(int unit);
    void end_pass();
    void write(int parameter, std::string_view name);
    void barrier(Barrier reason);

    Rounds& all() const { return rounds_; }

   private:
    Rounds& rounds_;
    int number_ = 1;
  };

  /// Marks the backward pass of an engine, whose gradients carry `loss_scale`, for as long as it lives.
  class Backward {
   public:
    Backward(Rounds& rounds, double loss_scale) : rounds_(rounds) { rounds.loss_scale_ = loss_scale; }
    Backward(const Backward&) = delete;
    Backward& operator=(const Backward&) = delete;
    ~Backward() { rounds_.loss_scale_ = 0; }

   private:
    Rounds& rounds_;
  };

  explicit Rounds(comm::Collectives& collectives);

  comm::Collectives& collectives() const { return collectives_; }
  bool has_engines() const { return !services_.empty(); }
  bool backward() const { return loss_scale_ > 0; }
  double loss_scale() const { return loss_scale_; }

  void barrier(Barrier reason);
  /// Returns when the call cannot leave a rank waiting for this one in a round.
  void wait_for_group(const UserCollective& call);

 private:
  enum class Kind { kForward, kBackward, kRows, kEndOfPass, kWrite, kUserCollective, kBarrier };
  struct Need {
    Kind kind;
    int engine = 0;
    int index = 0;
    bool operator==(const Need&) const = default;
  };
  struct Post {
    Need need;
    int rank;
  };
  struct Round {
    Post earliest;
    Post latest;
  };

  static std::string describe(const Post& post);
  Round exchange(const Need& need, std::string_view name);
  void serve_until(const Need& need, std::string_view name = {}, const UserCollective& call = {});
  void serve(const Need& need);
  bool group_is_complete(const Round& round, const UserCollective& call);

  comm::Collectives& collectives_;
  std::map<int, Services> services_;
  double loss_scale_ = 0;
  int process_;
};

}  // namespace shardrun::zero
