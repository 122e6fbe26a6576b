#include "launcher/core/preflight.h"

#include <algorithm>

#include <fmt/format.h>

namespace shardrun::launcher {
namespace {

/// An agent gives up on a peer or a file after 5 s.
constexpr Seconds kPatience{9};
/// In a larger job each agent tries only those that follow it, as a ring's links do.
constexpr std::size_t kMaxPeers = 32;

}  // namespace

Preflight::Preflight(int round, std::vector<Member> team, Seconds now)
    : round_(round), team_(std::move(team)), deadline_(now + kPatience) {}

std::vector<CheckNode> Preflight::orders() const {
  const std::vector<std::string> addresses = advertised_addresses(nodes_of(team_));
  std::vector<CheckNode> orders;
  for (std::size_t own = 0; own < team_.size(); ++own) {
    CheckNode order{.agent = team_[own].agent, .round = round_, .is_new = !team_[own].ready};
    for (std::size_t ahead = 1; ahead < team_.size() && order.peers.size() < kMaxPeers; ++ahead) {
      const std::size_t other = (own + ahead) % team_.size();
      const Node& node = team_[other].application.node;
      if (order.is_new || !team_[other].ready)
        order.peers.push_back(
            {team_[other].agent, node.host, addresses[other], node.beacon_port, node.badge});
    }
    orders.push_back(std::move(order));
  }
  return orders;
}

void Preflight::hear(const AgentChecked& checked) {
  if (checked.round == round_ && involves(checked.agent)) answers_.emplace(checked.agent, checked.findings);
}

bool Preflight::involves(int agent) const { return std::ranges::count(team_, agent, &Member::agent) > 0; }

bool Preflight::is_new(int agent) const {
  const auto member = std::ranges::find(team_, agent, &Member::agent);
  return member != team_.end() && !member->ready;
}

std::optional<Preflight::Verdict> Preflight::verdict(Seconds now) const {
  if (answers_.size() < team_.size() && now < deadline_) return std::nullopt;
  Verdict verdict;
  for (const Member& member : team_) {
    if (answers_.contains(member.agent)) continue;
    // An old member that is silent is about to be lost, and the new ones are not to blame for missing it.
    if (member.ready) return Verdict();
    verdict.refused[member.agent] =
        fmt::format("{} did not finish its preflight in {:g} s; is a file system hanging there?",
                    member.host(), kPatience.count());
  }
  for (const auto& [agent, findings] : answers_) {
    for (const protocol::Finding& finding : findings) {
      const bool peer_is_new = finding.peer && is_new(*finding.peer);
      verdict.refused.emplace(peer_is_new ? *finding.peer : agent, finding.problem);
    }
  }
  std::erase_if(verdict.refused, [&](const auto& entry) { return !is_new(entry.first); });
  for (const Member& member : team_) {
    if (!member.ready && !verdict.refused.contains(member.agent)) verdict.passed.push_back(member.agent);
  }
  return verdict;
}

}  // namespace shardrun::launcher
