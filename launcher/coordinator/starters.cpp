#include "launcher/coordinator/starters.h"

#include <chrono>
#include <condition_variable>
#include <mutex>

#include <shardrun/v1/agents.grpc.pb.h>

#include "launcher/agent/rendezvous.h"
#include "launcher/agent/worker_process.h"
#include "launcher/security/credentials.h"
#include "launcher/sites/forwarding.h"
#include "launcher/system/network.h"
#include "proto/convert.h"
#include "proto/names.h"

namespace shardrun::launcher {
namespace {

using namespace std::chrono_literals;

constexpr auto kExitPollInterval = 50ms;
constexpr auto kLeavingPatience = 1s;
constexpr auto kAgentPatience = 5s;
/// Only frees the call for the next invitation; it is the lease that decides when a node is lost.
constexpr auto kDaemonSilence = 60s;
constexpr auto kFirstPause = 2s;
constexpr auto kLongestPause = 60s;

/// All that is the same for every host.
v1::Invitation invitation_to(const Launch& launch, const std::string& host, int port,
                             const std::string& token) {
  v1::Invitation invitation;
  invitation.add_hosts(host);
  invitation.set_guessed(launch.site.cluster.master.host.empty());
  invitation.set_port(port);
  invitation.set_token(token);
  invitation.set_job_id(launch.plan.membership.job_id);
  invitation.set_cpu_only(launch.plan.launch.device == config::DeviceChoice::kCpu);
  std::error_code ignored;
  invitation.set_working_dir(std::filesystem::current_path(ignored).string());
  invitation.mutable_environment()->insert(launch.site.environment.begin(), launch.site.environment.end());
  invitation.mutable_environment()->erase(kSecretVariable);
  std::vector<std::string> exports = launch.site.exports;
  remove_exports(exports, kSecretVariable);
  invitation.mutable_exports()->Add(exports.begin(), exports.end());
  if (launch.program) protocol::encode(*launch.program, *invitation.mutable_program());
  return invitation;
}

std::string call_daemon(const config::Endpoint& daemon, const std::string& token,
                        const v1::Invitation& invitation, const std::stop_token& stop) {
  std::string address;
  try {
    address =
        protocol::Address{connect_to(daemon.host, daemon.port, kAgentPatience).remote_address, daemon.port}
            .text();
  } catch (const Error& error) {
    return fmt::format("{} does not answer ({}); is `shardrun agent` running there?", daemon.text(),
                       error.what());
  }
  const protocol::Channel channel(address, token, {.silence_limit = kDaemonSilence});
  const std::unique_ptr<grpc::ClientContext> call = channel.new_call();
  const std::stop_callback cancel(stop, [&] { call->TryCancel(); });
  v1::ServeReply reply;
  const grpc::Status status = v1::Daemon::Stub(channel.get()).Serve(call.get(), invitation, &reply);
  if (status.ok()) return reply.ending();
  if (status.error_code() != grpc::UNAVAILABLE && status.error_code() != grpc::UNAUTHENTICATED)
    return status.error_message();
  return fmt::format(
      "{} has another secret, or is not a `shardrun agent`; give both sides the same secret_file",
      daemon.text());
}

}  // namespace

Starters::Starters(const Launch& launch, const std::string& host, int port, const std::string& token,
                   const std::function<void(const StarterEnded&)>& on_end) {
  const std::vector<ListedHost>& hosts = launch.site.hosts;
  std::string daemon_token;
  if (std::ranges::any_of(hosts, [](const ListedHost& listed) { return listed.daemon.has_value(); }))
    daemon_token = derive_credentials(find_secret(launch.site.cluster.secret_file), kDaemonPurpose).token;

  for (int node_rank = 0; node_rank < std::ssize(hosts); ++node_rank) {
    const ListedHost& listed = hosts[node_rank];
    if (listed.is_local()) continue;
    v1::Invitation invitation = invitation_to(launch, host, port, token);
    invitation.set_node_rank(node_rank);
    invitation.set_name(listed.share.name);
    invitation.set_workers(listed.share.workers);
    invitation.mutable_devices()->Add(listed.share.devices.begin(), listed.share.devices.end());
    const auto invite = [=, &listed](const std::stop_token& stop) {
      const auto next_signal = [&] { return stop.stop_requested() ? SIGKILL : 0; };
      on_end({node_rank, listed.daemon ? call_daemon(*listed.daemon, daemon_token, invitation, stop)
                                       : run_agent_command(listed.command, invitation.SerializeAsString(),
                                                           next_signal)});
    };
    const config::NodeRange& nodes = launch.plan.membership.nodes;
    start(invite, /*persistent=*/listed.daemon && nodes.min < nodes.max);
  }
}

void Starters::start(std::function<void(const std::stop_token&)> invite, bool persistent) {
  threads_.emplace_back([this, invite = std::move(invite), persistent](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any stopped;
    for (auto pause = kFirstPause; !stop.stop_requested(); pause = std::min(2 * pause, kLongestPause)) {
      ++running_;
      invite(stop);
      --running_;
      if (!persistent) return;
      stopped.wait_for(lock, stop, pause, [] { return false; });
    }
  });
}

Starters::~Starters() {
  const auto deadline = std::chrono::steady_clock::now() + kLeavingPatience;
  while (running_ > 0 && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(kExitPollInterval / 5);
  for (std::jthread& thread : threads_) thread.request_stop();
}

std::string run_agent_command(const std::vector<std::string>& command, const std::string& invitation,
                              const std::function<int()>& next_signal) {
  try {
    WorkerProcess process(
        {.command = command, .on_output = [](int, std::string_view) {}, .input = invitation});
    for (;; std::this_thread::sleep_for(kExitPollInterval)) {
      if (const int signal = next_signal()) process.kill(signal);
      const auto change = process.poll();
      const auto* exit = change ? std::get_if<protocol::Exit>(&*change) : nullptr;
      if (exit == nullptr) continue;
      const std::string how =
          exit->signal != 0 ? protocol::signal_name(exit->signal) : fmt::format("exit code {}", exit->code);
      std::string words = protocol::printable(exit->log_tail);
      words.erase(words.find_last_not_of(' ') + 1);
      return words.empty() ? fmt::format("{} ended with {}", command.front(), how)
                           : fmt::format("{} ({})", words, how);
    }
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace shardrun::launcher
