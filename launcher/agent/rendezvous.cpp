#include "launcher/agent/rendezvous.h"

#include <chrono>
#include <cstdlib>
#include <utility>
#include <vector>

#include "launcher/agent/checks.h"
#include "launcher/agent/stop_signals.h"
#include "launcher/output/console.h"
#include "launcher/output/contact.h"
#include "launcher/security/credentials.h"
#include "launcher/system/network.h"
#include "launcher/system/this_host.h"
#include "runtime/base/error.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr Seconds kQuietWait{5};
/// A coordinator listens a moment before its contact file can be seen, and an earlier job may still be
/// leaving.
constexpr Seconds kRefusalPatience{8};
/// Until then, only the contact file is looked for in a job that has no port of the user's.
constexpr Seconds kGuessAfter{2};
constexpr Seconds kReportPatience{3};
/// Below the ports that the kernel hands out, and those of PyTorch.
constexpr int kFirstDerivedPort = 20'000;
constexpr int kDerivedPorts = 9'000;

fs::path usual_secret_file() {
  if (const fs::path config = own_variable("XDG_CONFIG_HOME"); !config.empty())
    return config / "shardrun/secret";
  const fs::path home = own_variable("HOME");
  if (home.empty()) throw InputError("HOME is not set, so name a secret_file, or set {}", kSecretVariable);
  return home / ".config/shardrun/secret";
}

class Rendezvous {
 public:
  Rendezvous(const config::ClusterConfig& cluster, fs::path contact_file, const AgentOptions& options)
      : cluster_(cluster), contact_file_(std::move(contact_file)), options_(options) {
    const std::optional<SecretDoor> door = find_secret_door(cluster, contact_file_);
    if (door && !cluster.master.host.empty()) {
      secret_door_ = {
          cluster.master.host, door->port,
          derive_credentials(door->secret, door->purpose, {cluster.tls_certificate, cluster.tls_key}).token};
    }
    if (contact_file_.empty() && !secret_door_) {
      throw InputError(
          "this node has no way to find the coordinator; give master_addr and master_port, or rdzv_endpoint");
    }
  }

  ExitCode run() {
    Clock::time_point last_unrefused = start_;
    for (bool mentioned = false;;) {
      const Visit visit = knock();
      if (visit.code) {
        print_now(stderr, visit.reason);
        return *visit.code;
      }
      const Seconds waited = Clock::now() - start_;
      if (!visit.reached) last_unrefused = Clock::now();
      if (Clock::now() - last_unrefused > kRefusalPatience)
        throw InputError("cannot join the job at {}. {}", visit.reason, advice());
      if (waited.count() > cluster_.join_timeout_seconds) {
        throw Error("found no coordinator in {:.0f} s (join_timeout): {}", waited.count(), visit.reason);
      }
      if (waited > kQuietWait && !std::exchange(mentioned, true))
        print_now(stderr, fmt::format("waiting for the coordinator: {}\n", visit.reason));
      if (await_stop_signal(waited < kQuietWait ? 50ms : 500ms) != 0) return ExitCode::kStopped;
    }
  }

  void report_setup_error() const {
    while (!knock().code && Clock::now() - start_ < kReportPatience && await_stop_signal(50ms) == 0) continue;
  }

 private:
  /// A contact file may be one that a killed job left, so only a refusal at the user's own address counts.
  Visit knock() const {
    Visit last{.reason =
                   fmt::format("there is no {} yet; does this node see the same folder as the coordinator?",
                               contact_file_.string())};
    for (const Door& door : doors()) {
      last = serve_job(door, options_);
      if (last.code) return last;
      last.reached &= door.port == cluster_.master.port;
    }
    if (secret_door_ && cluster_.master.port == 0 && Clock::now() - start_ > kGuessAfter) {
      if (Visit guess = serve_job(*secret_door_, options_); guess.code) return guess;
    }
    return last;
  }

  std::vector<Door> doors() const {
    std::vector<Door> doors;
    const config::Endpoint& master = cluster_.master;
    if (!contact_file_.empty()) refresh_view_of(contact_file_);
    const std::optional<Contact> contact = contact_file_.empty() ? std::nullopt : read_contact(contact_file_);
    const std::optional<protocol::Address> published =
        contact ? protocol::Address::parse(contact->address) : std::nullopt;
    if (published && (master.port == 0 || master.port == published->port)) {
      // A scheduler's name for the host may not resolve, and the user's may be the only one that does.
      doors.push_back({published->host, published->port, contact->token});
      if (!master.host.empty() && master.host != published->host)
        doors.push_back({master.host, published->port, contact->token});
    }
    if (secret_door_ && master.port != 0) doors.push_back(*secret_door_);
    return doors;
  }

  std::string advice() const {
    const std::string by_file =
        contact_file_.empty() ? ""
                              : fmt::format("must see the coordinator's {}, or ", contact_file_.string());
    return fmt::format(
        "A node {}needs the coordinator's rdzv_id and secret: copy ~/.config/shardrun/secret from that host, "
        "or give all nodes the same secret_file or {}",
        by_file, kSecretVariable);
  }

  const config::ClusterConfig& cluster_;
  const fs::path contact_file_;
  const AgentOptions& options_;
  const Clock::time_point start_ = Clock::now();
  std::optional<Door> secret_door_;
};

}  // namespace

std::string find_secret(const fs::path& file) {
  if (!file.empty()) return read_secret(file);
  const char* given = std::getenv(kSecretVariable);
  return given != nullptr ? given : read_or_make_secret(usual_secret_file());
}

std::string job_purpose(const config::ClusterConfig& cluster, const fs::path& contact_file) {
  const int port = cluster.master.port;
  return fmt::format("job {} {}", cluster.rdzv_id, port != 0 ? std::to_string(port) : contact_file.string());
}

std::optional<SecretDoor> find_secret_door(const config::ClusterConfig& cluster,
                                           const fs::path& contact_file) {
  const config::Endpoint& master = cluster.master;
  SecretDoor door{.port = master.port, .purpose = job_purpose(cluster, contact_file)};
  if (door.port == 0) {
    // The key of the user's own certificate may be on the coordinator's host alone.
    if (master.host.empty() || is_loopback_name(master.host) || !cluster.tls_key.empty()) return std::nullopt;
    door.port = kFirstDerivedPort + static_cast<int>(std::hash<std::string>()(door.purpose) % kDerivedPorts);
    if (cluster.api_address.port != 0) door.port = cluster.api_address.port;
  }
  try {
    door.secret = find_secret(cluster.secret_file);
    return door;
  } catch (const Error& error) {
    if (!cluster.secret_file.empty()) throw;
    if (master.port == 0) return std::nullopt;
    print_now(stderr,
              fmt::format("going on without a secret, so the nodes must share a folder: {}\n", error.what()));
    return std::nullopt;
  }
}

ExitCode rendezvous_and_serve(const config::ClusterConfig& cluster, const fs::path& contact_file,
                              const AgentOptions& options) {
  block_stop_signals(true);
  return Rendezvous(cluster, contact_file, options).run();
}

void send_setup_error(const config::ClusterConfig& cluster, const fs::path& contact_file,
                      const protocol::Application& application) {
  block_stop_signals(true);
  const AgentOptions options{.application = application, .has_peers = false};
  Rendezvous(cluster, contact_file, options).report_setup_error();
}

}  // namespace shardrun::launcher
