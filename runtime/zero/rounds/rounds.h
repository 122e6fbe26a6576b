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

/// Why a rank is at a barrier. Ranks that give different reasons get an error that names both.
enum class Barrier {
  kCreate,
  kStep,
  kDiscard,
  kRead,
  kWrite,
  kEdit,
  kRebuild,
  kSave,
  kLoad,
  kExplicit,
  kClose,
  kExit
};

/// A torch.distributed call that the user's own code makes.
struct UserCollective {
  /// Identifies the process group, or for a send or a receive the pair of ranks.
  std::uint64_t group_id = 0;
  int group_size = 0;
  /// Whether it is a send or a receive, which may return before its peer has come.
  bool point_to_point = false;
};

// Note [Rounds]
// Ranks may take different paths through a model, or have no data at all, yet must make the same collectives
// in the same order. So a rank never starts one on its own. It posts what it needs next, such as a gather of
// unit 3. In a round, a small all-reduce on the host finds the earliest of the ranks' needs, and every rank
// serves it, which means that it does its part of that collective. A rank whose own need was not served posts
// it again. From the earliest to the latest, the needs are:
//   1. a read of the state as it is now (see Note [Access to the shards]);
//   2. gathers in a forward pass, then gathers and reductions in a backward pass, then reductions of
//      embedding rows;
//   3. the end of a pass, which only keeps the ranks abreast, since ranks that are further on serve it too;
//   4. a read of the gradient as it is once all ranks have made their passes;
//   5. a write to a parameter, which is this late so that ranks making the same write are served together;
//   6. a user collective, which may start once its whole process group is waiting for it;
//   7. a barrier, which is reached only when no rank needs anything else.
// Rounds follow program order, never timing, so runs repeat exactly. The engines of one process share them,
// since one rank may be in one model while another rank is in a second.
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
    std::function<void(int request)> read;
  };

  /// Posts one engine's needs. All ranks create it, and destroy it, between the same two rounds.
  class Participant {
   public:
    Participant(Rounds& rounds, Services services);
    Participant(const Participant&) = delete;
    Participant& operator=(const Participant&) = delete;
    ~Participant();

    /// Each of these blocks until its need has been served, and serves other ranks' needs meanwhile. `name`
    /// is the parameter to name in an error.
    void gather(int unit, std::string_view name);
    /// This one must not be called in a backward pass.
    void gather_rows(int unit, std::string_view name);
    /// Blocks until no rank is still reading what the passes so far have left.
    void begin_backward();
    void reduce(int unit);
    void reduce_rows(int unit);
    void end_pass();
    void write(int parameter, std::string_view name);
    void read(int request, bool after_passes, std::string_view name);
    void barrier(Barrier reason);

    Rounds& all() const { return rounds_; }

   private:
    Rounds& rounds_;
    int number_ = 1;
  };

  explicit Rounds(comm::Collectives& collectives);

  comm::Collectives& collectives() const { return collectives_; }
  bool has_engines() const { return !services_.empty(); }
  /// While an engine's backward pass runs, this is the scale that its gradients carry. Otherwise it is 0.
  void set_loss_scale(double scale) { loss_scale_ = scale; }
  bool backward() const { return loss_scale_ > 0; }
  double loss_scale() const { return loss_scale_; }

  void barrier(Barrier reason);
  /// Serves rounds until this rank can enter the call without leaving another waiting for it in a round.
  void wait_for_group(const UserCollective& call);

 private:
  enum class Kind {
    kRead,
    kForward,
    kBeginBackward,
    kBackward,
    kRows,
    kEndOfPass,
    kLateRead,
    kWrite,
    kUserCollective,
    kBarrier
  };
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
