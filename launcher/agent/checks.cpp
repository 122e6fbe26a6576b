#include "launcher/agent/checks.h"

#include <fstream>
#include <future>

#include "launcher/output/own_files.h"
#include "launcher/system/network.h"
#include "runtime/config/cluster_config.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;
using protocol::Finding;
using std::chrono::milliseconds;

constexpr milliseconds kFileGrace{2000};

std::string last_error() { return std::generic_category().message(errno); }

std::optional<Finding> check_peer(const std::string& host, const protocol::Peer& peer,
                                  milliseconds patience) {
  std::string reason = "something else answers there";
  try {
    if (Beacon::ask(peer.address, peer.port, patience) == peer.badge) return std::nullopt;
  } catch (const Error& error) {
    reason = error.what();
  }
  return Finding{
      fmt::format("{} cannot reach {} at {}: {}. Nodes must reach each other on every TCP port; open the "
                  "firewall, or choose another network with local_addr or GLOO_SOCKET_IFNAME",
                  host, peer.host, config::Endpoint{peer.address, peer.port}.text(), reason),
      peer.agent};
}

bool holds_mark(const protocol::Sights& sights, milliseconds patience) {
  for (const auto deadline = std::chrono::steady_clock::now() + patience;;) {
    std::string mark;
    if (std::ifstream(sights.marker) >> mark && mark == sights.mark) return true;
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(milliseconds(100));
    refresh_view_of(sights.marker);
  }
}

std::vector<Finding> check_files(const std::string& host, const protocol::Sights& sights,
                                 milliseconds patience) {
  std::vector<Finding> findings;
  for (const fs::path& input : sights.inputs) {
    if (::access(input.c_str(), R_OK) == 0) continue;
    const std::string reason = last_error();
    findings.push_back({fmt::format("{} cannot read {}: {}. Every node needs it, at the same path", host,
                                    input.string(), reason)});
  }
  if (sights.output_dir.empty() || !findings.empty()) return findings;
  if (!holds_mark(sights, patience)) {
    findings.push_back(
        {fmt::format("{} does not see the coordinator's output_dir, {}. Each rank writes its part of a "
                     "checkpoint there, so choose a folder on a file system that all nodes share",
                     host, sights.output_dir.string())});
  } else if (::access(log_folder(sights.output_dir).c_str(), W_OK) != 0) {
    const std::string reason = last_error();
    findings.push_back(
        {fmt::format("{} cannot write to output_dir, {}: {}", host, sights.output_dir.string(), reason)});
  }
  return findings;
}

/// A call into a file system whose server is gone may never return, so its thread is not waited for.
std::future<std::vector<Finding>> start_file_checks(const std::string& host, const protocol::Sights& sights,
                                                    milliseconds patience) {
  std::packaged_task<std::vector<Finding>()> task([=] { return check_files(host, sights, patience); });
  std::future<std::vector<Finding>> findings = task.get_future();
  std::thread(std::move(task)).detach();
  return findings;
}

}  // namespace

std::vector<Finding> run_checks(const std::string& host, const std::vector<protocol::Peer>& peers,
                                const protocol::Sights& sights, milliseconds patience) {
  std::vector<std::future<std::optional<Finding>>> probes;
  probes.reserve(peers.size());
  for (const protocol::Peer& peer : peers)
    probes.push_back(std::async(std::launch::async, check_peer, host, peer, patience));
  std::future<std::vector<Finding>> files = start_file_checks(host, sights, patience);
  std::vector<Finding> findings{
      {fmt::format("{} gets no answer from the file system of output_dir, {}, or of an input", host,
                   sights.output_dir.string())}};
  if (files.wait_for(patience + kFileGrace) == std::future_status::ready) findings = files.get();
  for (auto& probe : probes) {
    if (std::optional<Finding> finding = probe.get()) findings.push_back(*std::move(finding));
  }
  return findings;
}

void refresh_view_of(const fs::path& file) {
  const fs::path folder = file.parent_path();
  for (const fs::path& above : {folder.parent_path().parent_path(), folder.parent_path(), folder}) {
    const Descriptor opened(::open(above.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  }
}

}  // namespace shardrun::launcher
