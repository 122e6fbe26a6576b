#include "launcher/agent/agent.h"

#include <chrono>
#include <cstdlib>
#include <list>
#include <thread>

#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <fmt/chrono.h>
#include <shardrun/v1/agents.grpc.pb.h>

#include "launcher/agent/inventory.h"
#include "launcher/agent/oom_watch.h"
#include "launcher/agent/worker_process.h"
#include "launcher/output/log_files.h"
#include "proto/agent_convert.h"
#include "proto/channel.h"
#include "proto/worker_process.h"

namespace shardrun::launcher {
namespace {

namespace asio = boost::asio;

constexpr std::chrono::seconds kOomMemory{10};
/// The shell's code for a program that cannot be run.
constexpr int kCannotRun = 126;

class GrpcAgent final : public Agent {
 public:
  explicit GrpcAgent(Options options)
      : options_(std::move(options)),
        channel_(options_.address, options_.token),
        stub_(channel_.get()),
        call_(channel_.new_call()) {
    child_signals_.add(SIGCHLD, asio::signal_set::flags::restart);
    watch_children();
    age_oom_watch();
    loop_ = std::jthread([this] { io_.run(); });
    reader_ = std::jthread([this] { read_orders(); });
  }

  ~GrpcAgent() override { call_->TryCancel(); }

 private:
  struct Child {
    int generation;
    int rank;
    WorkerProcess process;
  };

  /// The only code that does not run on `io_`.
  void read_orders() {
    stream_ = stub_.Attend(call_.get());
    v1::AgentMessage join;
    join.mutable_join()->set_node(options_.node);
    stream_->Write(join);
    for (v1::AgentOrder order; stream_->Read(&order);) {
      asio::post(io_, [this, order] {
        if (order.has_spawn()) spawn(order.spawn());
        if (order.has_kill()) kill_all();
      });
    }
    asio::post(io_, [this] {
      kill_all();
      io_.stop();
    });
  }

  void spawn(const v1::AgentOrder::Spawn& order) {
    oom_.forget();
    for (const int rank : order.ranks()) {
      v1::AgentMessage message = about(order.generation(), rank);
      try {
        children_.push_back({order.generation(), rank, WorkerProcess(process_options(order, rank))});
        message.set_spawned_pid(children_.back().process.pid());
      } catch (const Error& error) {
        *message.mutable_exited() =
            protocol::encode(protocol::Exit{.code = kCannotRun, .log_tail = error.what()});
      }
      stream_->Write(message);
    }
  }

  WorkerProcess::Options process_options(const v1::AgentOrder::Spawn& order, int rank) const {
    const auto now = std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
    WorkerProcess::Options process{
        .command = {options_.worker_program, "job"},
        .environment = {{protocol::kAddressVariable, options_.address},
                        {protocol::kTokenVariable, options_.token},
                        {protocol::kGenerationVariable, std::to_string(order.generation())},
                        {protocol::kRankVariable, std::to_string(rank)}},
        .log = log_file(order.log_folder(), rank),
        .banner = fmt::format("--- {:%F %T} UTC: rank {} starts on {}, generation {}\n", now, rank,
                              host_name(), order.generation())};
    // The count already follows a valid setting of the user's; OpenMP runs wild on a malformed one.
    process.environment["OMP_NUM_THREADS"] = std::to_string(order.threads());
    return process;
  }

  void kill_all() {
    for (const Child& child : children_) child.process.kill();
  }

  void watch_children() {
    child_signals_.async_wait([this](const boost::system::error_code& cancelled, int) {
      if (cancelled) return;
      children_.remove_if([this](Child& child) { return report_changes(child); });
      watch_children();
    });
  }

  /// Returns whether the child is gone.
  bool report_changes(Child& child) {
    while (auto change = child.process.poll()) {
      v1::AgentMessage message = about(child.generation, child.rank);
      if (auto* exit = std::get_if<protocol::Exit>(&*change)) {
        exit->out_of_memory = exit->signal == SIGKILL && oom_.killed_lately();
        *message.mutable_exited() = protocol::encode(*exit);
      } else {
        message.set_suspended(std::get<Suspended>(*change).suspended);
      }
      stream_->Write(message);
      if (message.has_exited()) return true;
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

  static v1::AgentMessage about(int generation, int rank) {
    v1::AgentMessage message;
    message.set_generation(generation);
    message.set_rank(rank);
    return message;
  }

  const Options options_;
  const protocol::Channel channel_;
  v1::Agents::Stub stub_;
  const std::unique_ptr<grpc::ClientContext> call_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::AgentMessage, v1::AgentOrder>> stream_;

  asio::io_context io_;
  asio::signal_set child_signals_{io_};
  asio::steady_timer oom_timer_{io_};
  OomWatch oom_;
  std::list<Child> children_;
  std::jthread loop_;
  std::jthread reader_;
};

}  // namespace

std::unique_ptr<Agent> Agent::start(Options options) {
  return std::make_unique<GrpcAgent>(std::move(options));
}

}  // namespace shardrun::launcher
