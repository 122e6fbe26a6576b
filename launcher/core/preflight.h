#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/core/actions.h"
#include "launcher/core/roster.h"

namespace shardrun::launcher {

/// One round of checks, before a team's new members get workers: each must see the job's files, and reach
/// and be reached by the others.
class Preflight {
 public:
  struct Verdict {
    std::vector<int> passed;
    /// With the reason. A new member that is in neither must be checked again.
    std::map<int, std::string> refused;
  };

  Preflight(int round, std::vector<Member> team, Seconds now);

  std::vector<CheckNode> orders() const;
  void hear(const AgentChecked& checked);
  bool involves(int agent) const;
  /// Unset until all have answered, or time is up.
  std::optional<Verdict> verdict(Seconds now) const;

 private:
  bool is_new(int agent) const;

  int round_;
  std::vector<Member> team_;
  Seconds deadline_;
  std::map<int, std::vector<protocol::Finding>> answers_;
};

}  // namespace shardrun::launcher
