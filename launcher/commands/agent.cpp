#include "launcher/commands/agent.h"

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <mutex>

#include <shardrun/v1/agents.grpc.pb.h>

#include "launcher/agent/rendezvous.h"
#include "launcher/agent/stop_signals.h"
#include "launcher/agent/worker_process.h"
#include "launcher/coordinator/starters.h"
#include "launcher/output/console.h"
#include "launcher/output/console_queue.h"
#include "launcher/security/listener.h"
#include "launcher/sites/forwarding.h"
#include "launcher/system/network.h"
#include "proto/convert.h"

namespace shardrun::launcher {
namespace {

using namespace std::chrono_literals;

/// The last job's agent may still be leaving.
constexpr auto kBusyPatience = 5s;

void put_first(v1::Invitation& invitation, const std::string& host) {
  if (!invitation.guessed() || host.empty()) return;
  invitation.set_guessed(false);
  invitation.add_hosts(host);
  invitation.mutable_hosts()->SwapElements(0, invitation.hosts_size() - 1);
}

// ---- One job

v1::Invitation read_invitation() {
  v1::Invitation invitation;
  if (::isatty(STDIN_FILENO) == 1 || !invitation.ParseFromFileDescriptor(STDIN_FILENO) ||
      invitation.hosts().empty()) {
    throw InputError(
        "standard input holds no invitation; `shardrun agent --stdin` is for a coordinator to start");
  }
  const std::string connection = own_variable("SSH_CONNECTION");
  put_first(invitation, connection.substr(0, connection.find(' ')));
  return invitation;
}

/// Takes on the invitation's environment and folder.
AgentOptions accept(const v1::Invitation& invitation) {
  for (const auto& [name, value] : invitation.environment())
    ::setenv(name.c_str(), value.c_str(), /*overwrite=*/1);
  apply_exports({invitation.exports().begin(), invitation.exports().end()});
  const bool runs_program = invitation.has_program();
  // A training job's paths are absolute.
  if (::chdir(invitation.working_dir().c_str()) != 0 && runs_program)
    throw_system_error("enter the working folder, " + invitation.working_dir());
  const Share share{.name = invitation.name(),
                    .workers = invitation.workers(),
                    .devices = {invitation.devices().begin(), invitation.devices().end()}};
  AgentOptions options{
      .application = {.node = take_inventory(
                          invitation.cpu_only() ? config::DeviceChoice::kCpu : config::DeviceChoice::kAuto,
                          share),
                      .node_rank = invitation.node_rank(),
                      .job_id = invitation.job_id(),
                      .version = version(),
                      .runs_program = runs_program,
                      .remote = true},
      .open_to_network = !std::ranges::all_of(invitation.hosts(), is_loopback_name),
      .has_console = false};
  options.local_address = chosen_address({});
  if (runs_program) {
    options.program = protocol::decode<protocol::Program>(invitation.program());
    added_stop_signals = options.program->signals;
  } else {
    options.worker_program = worker_program();
  }
  return options;
}

ExitCode serve_invitation() {
  prepare_signals();
  const v1::Invitation invitation = read_invitation();
  const AgentOptions options = accept(invitation);
  block_stop_signals(true);
  std::string problems;
  for (const std::string& host : invitation.hosts()) {
    const Visit visit = serve_job({host, invitation.port(), invitation.token()}, options);
    if (visit.code) {
      print_now(stderr, visit.reason);
      return *visit.code;
    }
    problems += visit.reason + "; ";
  }
  throw InputError("it cannot reach the coordinator at {}give master_addr an address that it can reach",
                   problems);
}

// ---- Job after job

/// From gRPC's "ipv4:HOST:PORT" or "ipv6:%5BHOST%5D:PORT".
std::string host_of_peer(const std::string& peer) {
  const std::string host = peer.substr(5, peer.rfind(':') - 5);
  return host.starts_with("%5B") ? host.substr(3, host.size() - 6) : host;
}

/// Each job gets an agent in a process of its own, so nothing of one job stays for the next.
class Daemon final : public v1::Daemon::Service {
 public:
  grpc::Status Serve(grpc::ServerContext* context, const v1::Invitation* request,
                     v1::ServeReply* reply) override {
    const std::unique_lock lock(busy_, kBusyPatience);
    if (!lock || stop_signal_ != 0)
      return {grpc::RESOURCE_EXHAUSTED,
              lock ? "the agent there is stopping" : "the agent there is busy with another job"};
    const std::string caller = host_of_peer(context->peer());
    v1::Invitation invitation = *request;
    put_first(invitation, caller);
    print_now(stderr, fmt::format("serving a job for {}\n", caller));
    int passed_on = 0;
    reply->set_ending(run_agent_command({program_, "agent", "--stdin"}, invitation.SerializeAsString(), [&] {
      if (context->IsCancelled()) return SIGKILL;
      return std::exchange(passed_on, stop_signal_) == 0 ? passed_on : 0;
    }));
    print_now(stderr, fmt::format("the job for {} has ended: {}\n", caller, reply->ending()));
    return grpc::Status::OK;
  }

  /// Passes the signal on to the job, if there is one, and blocks until that has ended.
  void stop(int signal) {
    stop_signal_ = signal;
    const std::lock_guard lock(busy_);
  }

 private:
  const std::string program_ = own_program();
  std::timed_mutex busy_;
  std::atomic<int> stop_signal_ = 0;
};

ExitCode serve_jobs(const AgentArguments& arguments) {
  const bool port_alone =
      !arguments.listen.empty() && arguments.listen.find_first_not_of("0123456789") == std::string::npos;
  const config::Endpoint wanted =
      config::parse_endpoint((port_alone ? ":" : "") + arguments.listen, "--listen");
  const bool any_port = arguments.listen == "0" || arguments.listen.ends_with(":0");
  const protocol::Address address{wanted.host.empty() ? "0.0.0.0" : wanted.host,
                                  wanted.port == 0 && !any_port ? kDaemonPort : wanted.port};
  const Credentials credentials = derive_credentials(find_secret(arguments.secret_file), kDaemonPurpose);
  // The jobs must not inherit the secret, or take this login's address for their coordinator's.
  ::unsetenv(kSecretVariable);
  ::unsetenv("SSH_CONNECTION");
  std::signal(SIGPIPE, SIG_IGN);
  block_stop_signals(true);

  Daemon daemon;
  Listener listener(address, credentials, {&daemon});
  print_now(stderr, fmt::format("listening at {}\n",
                                protocol::Address{address.host, listener.address().port}.text()));
  int signal = 0;
  while (signal == 0) signal = await_stop_signal(1h);
  daemon.stop(signal);
  listener.shut_down();
  return ExitCode::kSucceeded;
}

}  // namespace

ExitCode run_agent(const AgentArguments& arguments) {
  queue_console();
  return arguments.from_stdin ? serve_invitation() : serve_jobs(arguments);
}

}  // namespace shardrun::launcher
