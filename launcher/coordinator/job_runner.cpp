#include "launcher/coordinator/job_runner.h"

#include <chrono>
#include <cstdio>
#include <map>
#include <thread>

#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <fmt/format.h>

#include "launcher/agent/agent.h"
#include "launcher/coordinator/server.h"
#include "launcher/coordinator/switchboard.h"
#include "launcher/output/console.h"
#include "launcher/output/log_files.h"
#include "launcher/output/output_folder.h"
#include "launcher/output/reports.h"
#include "proto/names.h"
#include "proto/worker_process.h"

namespace shardrun::launcher {
namespace {

namespace asio = boost::asio;
using Clock = std::chrono::steady_clock;

bool is_ignored(int signal) {
  struct sigaction action{};
  return ::sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

/// Other threads start with them blocked, and this one takes them only while the job runs. So one that
/// comes after Asio has put back the default action cannot change the exit code.
void block_stop_signals(bool blocked) {
  sigset_t signals = protocol::stop_signal_set();
  sigaddset(&signals, SIGHUP);
  if (!blocked) sigemptyset(&signals);
  ::pthread_sigmask(SIG_SETMASK, &signals, nullptr);
}

class JobRunner final : public Host {
 public:
  explicit JobRunner(const Launch& launch)
      : launch_(launch), coordinator_(launch.plan), console_(Console::standard_output(launch.logging_steps)) {
    for (const int signal : protocol::kStopSignals) signals_.add(signal, asio::signal_set::flags::restart);
    // A closed terminal stops the job in good order, unless it runs under nohup.
    if (!is_ignored(SIGHUP)) signals_.add(SIGHUP, asio::signal_set::flags::restart);
    block_stop_signals(true);
    folder_.emplace(launch.output_dir);
  }

  ExitCode run() {
    const protocol::Address loopback{.host = "127.0.0.1"};
    const Credentials credentials = make_credentials(loopback);
    const std::string& token = credentials.token;
    server_ = Server::listen(*this, loopback, credentials, switchboard_->services());
    folder_->publish(
        {.address = server_->address().text(), .token = token, .read_token = credentials.read_token});
    greet();
    const std::unique_ptr<Agent> agent = Agent::start(
        {.address = server_->address().text(), .token = token, .worker_program = launch_.worker_program});
    await_signal();
    await_tick();
    block_stop_signals(false);
    io_.run();
    block_stop_signals(true);
    closer_.join();
    // The streams that closed last have yet to delete themselves.
    io_.restart();
    io_.poll();
    return exit_code_;
  }

  void post(std::function<void()> work) override { asio::post(io_, std::move(work)); }

  void handle(const Event& event) override {
    std::optional<std::string> problem;
    for (const Action& action : coordinator_.handle(event, now())) {
      try {
        std::visit([this](const auto& content) { carry_out(content); }, action);
        server_->observe(action);
      } catch (const std::exception& error) {
        problem = error.what();
      }
    }
    if (problem) handle(CoordinatorFailed{*problem});
  }

  bool admits(int generation, int rank) const override { return coordinator_.admits(generation, rank); }
  Store& store() override { return store_; }

  protocol::JobStatus status() const override {
    protocol::JobStatus status = coordinator_.status();
    status.skipped_steps = folder_->skipped_steps();
    status.output_dir = folder_->path();
    status.address = server_->address().text();
    status.pid = ::getpid();
    return status;
  }

 private:
  Seconds now() const { return Clock::now() - started_; }

  void greet() {
    const std::vector<Slot>& slots = launch_.plan.slots;
    const auto counted = [](std::size_t count, const char* noun) {
      return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
    };
    console_.say(fmt::format("starting {} on {} ({}, {} each); coordinator at {}",
                             counted(slots.size(), "worker"), slots.front().host,
                             slots.front().gpu ? "cuda" : "cpu", counted(slots.front().threads, "thread"),
                             server_->address().text()));
    for (const std::string& line : launch_.notes) console_.say(line);
  }

  void await_signal() {
    signals_.async_wait([this](const boost::system::error_code& cancelled, int signal) {
      if (cancelled) return;
      handle(signal == SIGINT ? Event(Interrupted{}) : Event(StopAsked{protocol::signal_name(signal)}));
      await_signal();
    });
  }

  void await_tick() {
    timer_.expires_after(std::chrono::ceil<Clock::duration>(launch_.plan.timeouts.tick_interval()));
    timer_.async_wait([this](const boost::system::error_code& cancelled) {
      if (cancelled) return;
      handle(Tick{});
      await_tick();
    });
  }

  void carry_out(const StartGeneration& start) {
    store_.reset(start.generation);
    std::map<int, SpawnOrder> orders;
    for (int rank = 0; const Slot& slot : launch_.plan.slots) {
      const SpawnOrder empty{
          .generation = start.generation, .threads = slot.threads, .log_folder = log_folder(folder_->path())};
      orders.try_emplace(slot.node, empty).first->second.ranks.push_back(rank++);
    }
    for (const auto& [node, order] : orders) switchboard_->spawn(node, order);
  }

  void carry_out(const KillWorkers&) { switchboard_->kill_workers(); }
  void carry_out(const protocol::Assignment& assignment) { switchboard_->assign(assignment); }
  void carry_out(const protocol::Requests& requests) { switchboard_->broadcast(requests); }
  void carry_out(const Say& say) { console_.say(say.line); }
  void carry_out(const protocol::Task& task) { console_.show(task, now()); }

  void carry_out(const protocol::TrainingBegan& began) {
    folder_->begin_training(began, status());
    console_.show(began, now());
  }

  void carry_out(const protocol::StepMetrics& metrics) {
    folder_->record(metrics);
    console_.show(metrics, now());
  }

  void carry_out(const protocol::Evaluation& evaluation) {
    folder_->record(evaluation);
    console_.show(evaluation, now());
  }

  void carry_out(const protocol::CheckpointSaved& saved) {
    folder_->checkpoint_saved();
    console_.show(saved, now());
  }

  void carry_out(const EndJob& end) {
    store_.reset(std::nullopt);
    switchboard_->close();
    server_->close();
    closer_ = std::jthread([this] {
      server_->shut_down();
      io_.stop();
    });
    console_.close();
    const protocol::JobStatus last = status();
    const bool failed = last.state == protocol::JobState::kFailed;
    exit_code_ = end.code;
    try {
      folder_->end(end, last);
    } catch (const std::exception& error) {
      std::fputs(fmt::format("{}: {}\n", failed ? "also" : "error", error.what()).c_str(), stderr);
      if (end.code == ExitCode::kSucceeded) exit_code_ = ExitCode::kFailed;
    }
    if (failed) {
      std::fputs(failure_report(last.faults.back(), launch_.temporary_output ? "" : last.output_dir).c_str(),
                 stderr);
    } else if (!launch_.temporary_output && exit_code_ == end.code) {
      std::fputs(closing_report(end.code, last).c_str(), stdout);
      std::fflush(stdout);
    }
  }

  const Launch& launch_;
  const Clock::time_point started_ = Clock::now();
  asio::io_context io_;
  asio::signal_set signals_{io_};
  asio::steady_timer timer_{io_};
  Coordinator coordinator_;
  Store store_;
  Console console_;
  /// Claimed only once signals are caught, so that none can leave it littered.
  std::optional<OutputFolder> folder_;
  const std::unique_ptr<Switchboard> switchboard_ = Switchboard::create(*this);
  std::unique_ptr<Server> server_;
  std::jthread closer_;
  ExitCode exit_code_ = ExitCode::kFailed;
};

}  // namespace

ExitCode run_job(const Launch& launch) { return JobRunner(launch).run(); }

}  // namespace shardrun::launcher
