#include "launcher/agent/agent.h"

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <future>
#include <list>
#include <thread>

#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>

#include "launcher/agent/agent_link.h"
#include "launcher/agent/checks.h"
#include "launcher/agent/lease_keeper.h"
#include "launcher/agent/oom_watch.h"
#include "launcher/agent/rank_process.h"
#include "launcher/agent/stop_signals.h"
#include "launcher/core/faults.h"
#include "launcher/output/console.h"
#include "launcher/security/credentials.h"
#include "launcher/system/network.h"
#include "proto/convert.h"

namespace shardrun::launcher {
namespace {

namespace asio = boost::asio;
using namespace std::chrono_literals;

constexpr auto kOomMemory = 10s;
constexpr auto kConnectPatience = 3s;
constexpr auto kCheckPatience = 5s;
constexpr auto kWindUpInterval = 50ms;
/// Wrappers such as `timeout` pass one Ctrl-C on to both the process and its group.
constexpr auto kSameInterrupt = 50ms;
/// The shell's code for a program that cannot be run.
constexpr int kCannotRun = 126;

v1::AgentMessage about(int generation, int rank) {
  v1::AgentMessage message;
  message.set_generation(generation);
  message.set_rank(rank);
  return message;
}

bool shared_memory_is_full() {
  constexpr std::uintmax_t kLittle = 1 << 20;
  std::error_code ignored;
  return std::filesystem::space("/dev/shm", ignored).available < kLittle;
}

Visit dismissed(const v1::AgentOrder::Dismissal& dismissal, const AgentOptions& options) {
  return {.code = static_cast<ExitCode>(dismissal.exit_code()),
          .reason = options.shares_console ? "" : dismissal.reason()};
}

/// An agent that a job has welcomed. All but the reading of orders, the checks and the lease is on one
/// thread.
class Agent {
 public:
  Agent(AgentLink& link, const v1::AgentOrder::Welcome& welcome, std::string address,
        const AgentOptions& options)
      : link_(link), options_(options), welcome_(welcome), address_(std::move(address)) {
    child_signals_.add(SIGCHLD, asio::signal_set::flags::restart);
    if (!options.application.remote) return;
    for (const int signal : stop_signals()) stop_signals_.add(signal, asio::signal_set::flags::restart);
    const Seconds length(welcome.lease_seconds());
    lease_.emplace(
        length, [this](Seconds patience) { return link_.renew(welcome_, patience); },
        [this] {
          asio::post(io_, [this] { lose_coordinator("it has not answered within heartbeat_timeout"); });
        });
  }

  Visit run() {
    const std::jthread reader([this] { read_orders(); });
    say("joined the job at " + address_);
    watch_children();
    watch_stop_signals();
    age_oom_watch();
    if (options_.program) asio::post(io_, [this] { reserve_port(); });
    if (options_.application.remote) block_stop_signals(false);
    try {
      io_.run();
    } catch (const std::exception& error) {
      end({.code = ExitCode::kFailed,
           .reason = fmt::format("error: the agent on {} failed: {}\n", options_.application.node.host,
                                 error.what())});
    }
    block_stop_signals(true);
    return visit_;
  }

 private:
  struct Child {
    int generation;
    int rank;
    WorkerProcess process;
  };

  void read_orders() {
    while (std::optional<v1::AgentOrder> order = link_.read()) {
      asio::post(io_, [this, order = *std::move(order)] { obey(order); });
    }
    asio::post(io_, [this] { lose_coordinator("it ended, or the connection to it broke"); });
  }

  void obey(const v1::AgentOrder& order) {
    if (order.has_spawn()) spawn(order.spawn());
    if (order.has_kill()) {
      signal_all(order.kill().signal());
      poll_children();
    }
    if (order.has_check()) check(order.check());
    if (order.has_dismissal()) end(dismissed(order.dismissal(), options_));
  }

  void check(const v1::AgentOrder::Check& order) {
    const auto run = [this, order] {
      block_stop_signals(true);
      const auto [round, peers, sights] = protocol::decode<protocol::Check>(order);
      v1::AgentMessage message;
      const auto findings = run_checks(options_.application.node.host, peers, sights, kCheckPatience);
      protocol::encode(protocol::Checked{round, findings}, *message.mutable_checked());
      link_.send(std::move(message));
    };
    // An earlier round may still be waiting for a peer, so none is waited for here.
    checkers_.remove_if([](const auto& done) { return done.wait_for(0s) == std::future_status::ready; });
    checkers_.push_back(std::async(std::launch::async, run));
  }

  /// Offers a port for the next generation. The previous port is held until then, so that the two differ.
  void reserve_port() {
    spare_port_ = std::make_unique<ReservedPort>();
    v1::AgentMessage message;
    message.set_spare_port(spare_port_->port());
    link_.send(std::move(message));
  }

  void spawn(const v1::AgentOrder::Spawn& order) {
    oom_.forget();
    if (options_.program) reserve_port();
    const RankContext context{.agent = options_,
                              .coordinator = address_,
                              .token = welcome_.token(),
                              .log_folder = order.log_folder(),
                              .ship = [this](const protocol::Output& output) { ship(output); }};
    std::vector<int> ranks;
    for (const auto& entry : order.places()) {
      const auto place = protocol::decode<protocol::Place>(entry);
      v1::AgentMessage message = about(place.generation, place.rank);
      try {
        children_.push_back({place.generation, place.rank, WorkerProcess(rank_process(context, place))});
        message.set_spawned_pid(children_.back().process.pid());
      } catch (const Error& error) {
        protocol::encode(protocol::Exit{.code = kCannotRun, .log_tail = error.what()},
                         *message.mutable_exited());
      }
      link_.send(std::move(message));
      ranks.push_back(place.rank);
    }
    say(fmt::format("starting {} of {} here", describe_ranks(ranks), order.places(0).world_size()));
  }

  void say(const std::string& line) const {
    if (options_.application.remote && options_.has_console && !options_.shares_console)
      print_now(stderr, line + '\n');
  }

  /// On any thread.
  void ship(const protocol::Output& output) {
    v1::AgentMessage message = about(0, output.rank);
    message.mutable_output()->set_log(output.log);
    message.mutable_output()->set_out(output.out);
    message.mutable_output()->set_err(output.err);
    link_.await_room();
    link_.send(std::move(message));
  }

  void signal_all(int signal) {
    for (Child& child : children_) child.process.kill(signal);
  }

  void lose_coordinator(std::string_view how) {
    end({.code = ExitCode::kFailed,
         .reason = fmt::format("error: {} lost the coordinator at {}: {}. The workers here have been ended\n",
                               options_.application.node.host, address_, how)});
  }

  void end(Visit visit) {
    signal_all(SIGKILL);
    visit_ = std::move(visit);
    link_.cancel();
    lease_.reset();
    io_.stop();
  }

  void watch_stop_signals() {
    stop_signals_.async_wait([this](const boost::system::error_code& cancelled, int signal) {
      if (cancelled) return;
      const auto now = std::chrono::steady_clock::now();
      if (signal == SIGINT && !interrupted_at_) interrupted_at_ = now;
      if (signal == SIGINT && now - *interrupted_at_ >= kSameInterrupt) {
        end({.code = ExitCode::kQuit, .reason = "quit without saving\n"});
        return;
      }
      v1::AgentMessage message;
      message.set_signal(signal);
      link_.send(std::move(message));
      watch_stop_signals();
    });
  }

  void watch_children() {
    child_signals_.async_wait([this](const boost::system::error_code& cancelled, int) {
      if (cancelled) return;
      poll_children();
      watch_children();
    });
  }

  void poll_children() {
    children_.remove_if([this](Child& child) { return report_changes(child); });
    if (std::ranges::none_of(children_, &WorkerProcess::is_winding_up, &Child::process)) return;
    wind_up_timer_.expires_after(kWindUpInterval);
    wind_up_timer_.async_wait([this](const boost::system::error_code& cancelled) {
      if (!cancelled) poll_children();
    });
  }

  /// Returns whether the child is gone.
  bool report_changes(Child& child) {
    while (auto change = child.process.poll()) {
      v1::AgentMessage message = about(child.generation, child.rank);
      auto* exit = std::get_if<protocol::Exit>(&*change);
      if (exit != nullptr) {
        exit->out_of_memory = exit->signal == SIGKILL && oom_.killed_lately();
        if (exit->signal == SIGBUS && shared_memory_is_full())
          exit->log_tail += "\n/dev/shm on this host is full, which causes bus errors; make room there";
        protocol::encode(*exit, *message.mutable_exited());
      } else {
        message.set_suspended(std::get<Suspended>(*change).suspended);
      }
      link_.send(std::move(message));
      if (exit != nullptr) return true;
    }
    return false;
  }

  void age_oom_watch() {
    oom_timer_.expires_after(kOomMemory);
    oom_timer_.async_wait([this](const boost::system::error_code& cancelled) {
      if (cancelled) return;
      oom_.age();
      age_oom_watch();
    });
  }

  AgentLink& link_;
  const AgentOptions& options_;
  const v1::AgentOrder::Welcome welcome_;
  /// The coordinator's address.
  const std::string address_;

  asio::io_context io_;
  asio::signal_set child_signals_{io_};
  asio::signal_set stop_signals_{io_};
  asio::steady_timer oom_timer_{io_};
  asio::steady_timer wind_up_timer_{io_};
  OomWatch oom_;
  std::unique_ptr<ReservedPort> spare_port_;
  std::optional<std::chrono::steady_clock::time_point> interrupted_at_;
  std::list<Child> children_;
  std::list<std::future<void>> checkers_;
  std::optional<LeaseKeeper> lease_;
  Visit visit_;
};

/// Throws Error if the agent does not get in.
Visit enter(const Door& door, const Connection& route, const AgentOptions& options) {
  protocol::Application application = options.application;
  Node& node = application.node;
  node.address = options.local_address.empty() ? route.local_address : options.local_address;
  if (application.remote) node.coordinator_address = route.remote_address;
  std::optional<Beacon> beacon;
  if (options.has_peers) {
    node.badge = make_secret();
    node.beacon_port = beacon.emplace(options.open_to_network ? "" : node.address, node.badge).port();
  }

  const std::string address = protocol::Address{route.remote_address, door.port}.text();
  AgentLink link(address, door.token);
  v1::AgentMessage join;
  protocol::encode(application, *join.mutable_join());
  // A coordinator in this process answers as soon as it runs.
  const v1::AgentOrder first = link.join(join, application.remote ? Seconds(10s) : Seconds(24h));
  if (first.has_welcome()) return Agent(link, first.welcome(), address, options).run();
  if (first.dismissal().wrong_job()) throw Error("{}", first.dismissal().reason());
  return dismissed(first.dismissal(), options);
}

}  // namespace

Visit serve_job(const Door& door, const AgentOptions& options) {
  bool reached = false;
  try {
    Connection route = connect_to(door.host, door.port, kConnectPatience);
    route.socket = Descriptor();
    reached = true;
    return enter(door, route, options);
  } catch (const Error& error) {
    return {.reached = reached,
            .reason = fmt::format("{}: {}", protocol::Address{door.host, door.port}.text(), error.what())};
  }
}

}  // namespace shardrun::launcher
