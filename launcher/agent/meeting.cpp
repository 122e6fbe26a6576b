#include "launcher/agent/meeting.h"

#include <chrono>
#include <cstdlib>
#include <utility>
#include <vector>

#include "launcher/agent/checks.h"
#include "launcher/agent/stop_signals.h"
#include "launcher/output/console.h"
#include "launcher/output/contact.h"
#include "launcher/security/credentials.h"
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

fs::path usual_secret_file() {
  const char* config = std::getenv("XDG_CONFIG_HOME");
  const char* home = std::getenv("HOME");
  if (config != nullptr && *config != 0) return fs::path(config) / "shardrun/secret";
  if (home == nullptr || *home == 0)
    throw InputError("HOME is not set, so name a secret_file, or set {}", kSecretVariable);
  return fs::path(home) / ".config/shardrun/secret";
}

class Meeting {
 public:
  Meeting(const config::ClusterConfig& cluster, fs::path contact_file, const AgentOptions& options)
      : cluster_(cluster), contact_file_(std::move(contact_file)), options_(options) {
    if (const std::optional<std::string> secret = job_secret(cluster)) {
      secret_token_ =
          derive_credentials(*secret, job_purpose(cluster), {cluster.tls_certificate, cluster.tls_key}).token;
    }
    if (contact_file_.empty() && (!secret_token_ || cluster.master.host.empty())) {
      throw InputError(
          "this node has no way to find the coordinator; give master_addr and master_port, or rdzv_endpoint");
    }
  }

  ExitCode run() {
    const Clock::time_point start = Clock::now();
    Clock::time_point last_unrefused = start;
    for (bool mentioned = false;;) {
      const Visit visit = knock();
      if (visit.code) {
        print_now(stderr, visit.reason);
        return *visit.code;
      }
      const Seconds waited = Clock::now() - start;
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
    if (secret_token_ && !master.host.empty()) doors.push_back({master.host, master.port, *secret_token_});
    return doors;
  }

  std::string advice() const {
    const std::string by_file =
        contact_file_.empty() ? ""
                              : fmt::format("must see the coordinator's {}, or ", contact_file_.string());
    return fmt::format(
        "A node {}needs the coordinator's rdzv_id and secret: copy ~/.config/shardrun/secret from that host, "
        "or give all "
        "nodes the same secret_file or {}",
        by_file, kSecretVariable);
  }

  const config::ClusterConfig& cluster_;
  const fs::path contact_file_;
  const AgentOptions& options_;
  std::optional<std::string> secret_token_;
};

}  // namespace

std::string find_secret(const fs::path& file) {
  if (!file.empty()) return read_secret(file);
  const char* given = std::getenv(kSecretVariable);
  return given != nullptr ? given : read_or_make_secret(usual_secret_file());
}

std::optional<std::string> job_secret(const config::ClusterConfig& cluster) {
  if (cluster.master.port == 0) return std::nullopt;
  try {
    return find_secret(cluster.secret_file);
  } catch (const Error& error) {
    if (!cluster.secret_file.empty()) throw;
    print_now(stderr,
              fmt::format("going on without a secret, so the nodes must share a folder: {}\n", error.what()));
    return std::nullopt;
  }
}

std::string job_purpose(const config::ClusterConfig& cluster) {
  return fmt::format("job {} {}", cluster.rdzv_id, cluster.master.port);
}

ExitCode meet_and_serve(const config::ClusterConfig& cluster, const fs::path& contact_file,
                        const AgentOptions& options) {
  block_stop_signals(true);
  return Meeting(cluster, contact_file, options).run();
}

}  // namespace shardrun::launcher
