#include "launcher/core/roster.h"

#include <algorithm>
#include <climits>

#include <fmt/format.h>

#include "runtime/base/text.h"

namespace shardrun::launcher {
namespace {

/// A listed host is either on its way or about to be reported, unless its ssh hangs.
constexpr Seconds kListedLastCall{30};
constexpr std::size_t kNamesShown = 8;

const char* command_of(bool runs_program) { return runs_program ? "run" : "train"; }

}  // namespace

Roster::Roster(Membership rules) : rules_(std::move(rules)) {
  for (int rank = 0; rank < std::ssize(rules_.listed); ++rank) expected_.insert(rank);
}

std::optional<Refusal> Roster::judge(const protocol::Application& application, bool started) const {
  using Kind = Refusal::Kind;
  const std::string& host = application.node.host;
  if (application.job_id != rules_.job_id) {
    return Refusal{Kind::kWrongJob,
                   fmt::format("its rdzv_id is '{}', not '{}'", rules_.job_id, application.job_id)};
  }
  if (application.version != rules_.version) {
    return Refusal{
        Kind::kIncompatible,
        fmt::format("{} has shardrun version {}, but the coordinator has {}; install the same on every node",
                    host, application.version, rules_.version)};
  }
  if (application.runs_program != rules_.runs_program) {
    return Refusal{Kind::kIncompatible,
                   fmt::format("{} runs `shardrun {}`, but the coordinator runs `shardrun {}`", host,
                               command_of(application.runs_program), command_of(rules_.runs_program))};
  }
  if (!application.setup_error.empty())
    return Refusal{Kind::kIncompatible,
                   fmt::format("{} cannot take part: {}", host, application.setup_error)};
  // After the start, a repeated node_rank may be a node that has come back before it was missed.
  if (started || !application.node_rank) return std::nullopt;
  for (const auto& [agent, member] : members_) {
    if (member.application.node_rank != application.node_rank) continue;
    return Refusal{Kind::kTaken, fmt::format("{} has node_rank {}, and so has {}; give each node its own",
                                             host, *application.node_rank, member.host())};
  }
  return std::nullopt;
}

void Roster::add(int agent, const protocol::Application& application, Seconds now) {
  members_.emplace(agent, Member{.agent = agent, .application = application});
  cross_off(application.node_rank.value_or(-1));
  last_arrival_ = now;
}

Member* Roster::find(int agent) {
  const auto found = members_.find(agent);
  return found == members_.end() ? nullptr : &found->second;
}

std::vector<Member> Roster::team() const {
  std::vector<Member> team;
  for (const bool ready : {true, false}) {
    for (const auto& [agent, member] : members_) {
      if (member.ready == ready && std::ssize(team) < rules_.nodes.max) team.push_back(member);
    }
  }
  std::ranges::sort(team, {}, [](const Member& member) {
    return std::pair(member.application.node_rank.value_or(INT_MAX), member.agent);
  });
  return team;
}

std::vector<Slot> Roster::place(const config::LaunchConfig& launch) const {
  const std::vector<Member> members = team();
  std::vector<Slot> slots = place_workers(launch, nodes_of(members));
  for (Slot& slot : slots) slot.agent = members[slot.agent].agent;
  return slots;
}

bool Roster::has_quorum(bool started, Seconds now) const {
  const auto here = std::ssize(members_);
  if (here < rules_.nodes.min) return false;
  if (started || here >= rules_.nodes.max) return true;
  if (rules_.listed.empty()) return now - last_arrival_ >= rules_.last_call;
  return expected_.empty() || now - last_arrival_ >= std::max(rules_.last_call, kListedLastCall);
}

bool Roster::can_fill(bool started) const {
  const bool open = rules_.listed.empty() && (!started || rules_.nodes.min < rules_.nodes.max);
  return open || std::ssize(members_) + std::ssize(expected_) >= rules_.nodes.min;
}

std::string Roster::describe_shortage() const {
  std::vector<std::string> here;
  std::set<int> ranks;
  for (const auto& [agent, member] : members_) {
    here.push_back(member.host());
    ranks.insert(member.application.node_rank.value_or(-1));
  }
  std::vector<std::string> missing;
  missing.reserve(expected_.size());
  for (const int rank : expected_) missing.push_back(rules_.listed[rank]);
  for (int rank = 0; rules_.listed.empty() && !ranks.contains(-1) && rank < rules_.nodes.min; ++rank) {
    if (!ranks.contains(rank)) missing.push_back(fmt::format("node_rank {}", rank));
  }
  std::string text =
      fmt::format("the job needs {}, and has {}", counted(rules_.nodes.min, "node"), here.size());
  if (!here.empty()) text += fmt::format(" ({})", describe_hosts(here));
  return missing.empty() ? text : fmt::format("{}; missing: {}", text, describe_hosts(missing));
}

std::vector<Node> nodes_of(const std::vector<Member>& members) {
  std::vector<Node> nodes;
  nodes.reserve(members.size());
  for (const Member& member : members) nodes.push_back(member.application.node);
  return nodes;
}

std::string describe_hosts(const std::vector<std::string>& hosts) {
  std::set<std::string> seen;
  std::vector<std::string> distinct;
  for (const std::string& host : hosts) {
    if (seen.insert(host).second) distinct.push_back(host);
  }
  return some_of(distinct, kNamesShown);
}

}  // namespace shardrun::launcher
