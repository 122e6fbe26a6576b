#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launcher/core/events.h"
#include "launcher/core/placement.h"
#include "runtime/config/cluster_config.h"

namespace shardrun::launcher {

/// Whom a job takes, and how long it waits for them.
struct Membership {
  /// These count agents.
  config::NodeRange nodes;
  /// The hosts whose agents the coordinator starts, by node rank. Without any, agents come by themselves.
  std::vector<std::string> listed;
  std::string job_id;
  std::string version;
  bool runs_program = false;
  Seconds join_timeout{600};
  Seconds last_call{5};
};

struct Member {
  int agent = 0;
  protocol::Application application;
  /// It has passed a preflight.
  bool ready = false;
  int spare_port = 0;

  const std::string& host() const { return application.node.host; }
};

struct Refusal {
  enum class Kind { kWrongJob, kIncompatible, kTaken };

  Kind kind;
  std::string reason;
};

/// The agents that are with a job now. Those beyond its greatest number of nodes wait as spares.
class Roster {
 public:
  explicit Roster(Membership rules);

  std::optional<Refusal> judge(const protocol::Application& application, bool started) const;
  void add(int agent, const protocol::Application& application, Seconds now);
  void remove(int agent) { members_.erase(agent); }
  /// Null for one that is not with the job.
  Member* find(int agent);
  int size() const { return static_cast<int>(members_.size()); }
  /// Expects the listed host no longer. Returns whether it was still expected.
  bool cross_off(int node_rank) { return expected_.erase(node_rank) > 0; }

  /// Those that the next generation would have, in the order of their ranks.
  std::vector<Member> team() const;
  /// Throws InputError.
  std::vector<Slot> place(const config::LaunchConfig& launch) const;

  /// Whether a generation should start with those that are here.
  bool has_quorum(bool started, Seconds now) const;
  /// Whether enough are here, or may yet come. Nobody replaces a node in a job of a fixed size.
  bool can_fill(bool started) const;
  /// "the job needs 3 nodes, and has 2 (n1, n2); missing: node_rank 2".
  std::string describe_shortage() const;

 private:
  Membership rules_;
  std::map<int, Member> members_;
  /// The node ranks of the listed hosts that have neither joined nor failed.
  std::set<int> expected_;
  Seconds last_arrival_{0};
};

std::vector<Node> nodes_of(const std::vector<Member>& members);

/// "n1, n2, n3 and 5 more", each once.
std::string describe_hosts(const std::vector<std::string>& hosts);

}  // namespace shardrun::launcher
