// Feeds the Coordinator from gRPC, signals and the clock, and carries out its actions.

#include <chrono>
#include <cstdio>
#include <thread>

#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <fmt/format.h>

#include "launcher/agent/checks.h"
#include "launcher/agent/stop_signals.h"
#include "launcher/api/narrator.h"
#include "launcher/coordinator/front_door.h"
#include "launcher/coordinator/job_service.h"
#include "launcher/coordinator/starters.h"
#include "launcher/coordinator/switchboard.h"
#include "launcher/output/console.h"
#include "launcher/output/output_folder.h"
#include "launcher/output/own_files.h"
#include "launcher/output/status_text.h"
#include "launcher/output/trackers.h"
#include "launcher/report/run_reports.h"
#include "launcher/security/listener.h"
#include "proto/names.h"

namespace shardrun::launcher {
namespace {

namespace asio = boost::asio;
using Clock = std::chrono::steady_clock;

/// "4 workers on 2 nodes: n1, n2".
std::string describe_layout(const std::vector<Slot>& slots) {
  const std::string workers = counted(slots.size(), "worker");
  if (slots.back().group_rank == 0) return fmt::format("{} on {}", workers, slots.front().host);
  std::vector<std::string> hosts;
  hosts.reserve(slots.size());
  for (const Slot& slot : slots) hosts.push_back(slot.host);
  return fmt::format("{} on {}: {}", workers, counted(slots.back().group_rank + 1, "node"),
                     describe_hosts(hosts));
}

bool is_heartbeat(const Event& event) {
  const auto* worker = std::get_if<WorkerEvent>(&event);
  const auto* report = worker != nullptr ? std::get_if<protocol::Report>(&worker->what) : nullptr;
  return report != nullptr && std::holds_alternative<protocol::Heartbeat>(*report);
}

class JobRunner final : public ServedJob {
 public:
  explicit JobRunner(const Launch& launch)
      : launch_(launch),
        door_(choose_front_door(launch)),
        coordinator_(launch.plan),
        console_(launch.program ? Console::standard_error()
                                : Console::standard_output(launch.logging_steps)) {
    for (const int signal : stop_signals()) signals_.add(signal, asio::signal_set::flags::restart);
    block_stop_signals(true);
    folder_.emplace(launch.output_dir);
    if (launch.temporary_output && !launch.program) return;
    reports_ = RunReports::create({.output_dir = folder_->path(),
                                   .status = [this] { return status(); },
                                   .warn = [this](const std::string& line) { console_.say(line); },
                                   .may_write = [this] { return folder_->is_held(); },
                                   .of_program = launch.program.has_value()});
  }

  Ending run(const std::optional<AgentOptions>& own_agent) {
    listen();
    const Starters starters(launch_, door_.host, server_->address().port, door_.credentials.token,
                            [this](const StarterEnded& ended) { post([this, ended] { handle(ended); }); });
    std::jthread agent;
    if (own_agent) agent = std::jthread([&] { run_agent(*own_agent); });
    await_signal();
    await_tick();
    block_stop_signals(false);
    io_.run();
    block_stop_signals(true);
    closer_.join();
    // The streams that closed last have yet to delete themselves.
    io_.restart();
    io_.poll();
    trackers_.finish([] { return await_stop_signal(std::chrono::milliseconds(20)) != 0; });
    return ending_;
  }

  void post(std::function<void()> work) override { asio::post(io_, std::move(work)); }

  void handle(const Event& event) override {
    if (!is_heartbeat(event)) check_folder();
    decide(event);
  }

  bool workers_may_write() override {
    if (launch_.program) return true;
    // Over NFS, another host may have deleted it a moment ago.
    refresh_view_of(ControlFiles(launch_.output_dir).lock);
    return check_folder();
  }

  bool admits(int generation, int rank) const override { return coordinator_.admits(generation, rank); }
  Store& store() override { return store_; }

  protocol::JobStatus status() const override {
    if (last_status_) return *last_status_;
    protocol::JobStatus status = coordinator_.status();
    status.skipped_steps = folder_->skipped_steps();
    status.output_dir = folder_->path();
    status.address = address_;
    status.pid = ::getpid();
    return status;
  }

 private:
  Seconds now() const { return Clock::now() - started_; }

  void decide(const Event& event) {
    std::optional<std::string> problem;
    for (const Action& action : coordinator_.handle(event, now())) {
      try {
        std::visit([this](const auto& content) { carry_out(content); }, action);
        narrator_.observe(action);
        if (reports_) reports_->observe(action);
      } catch (const std::exception& error) {
        problem = error.what();
      }
      trackers_.observe(action);
    }
    if (problem) decide(CoordinatorFailed{*problem});
  }

  /// Returns whether the job still holds its folder. A program needs none, and goes on without its logs.
  bool check_folder() {
    if (!folder_) return false;
    if (folder_->is_held()) return true;
    if (!launch_.program) {
      decide(CoordinatorFailed{loss_of_folder()});
    } else if (!std::exchange(told_of_loss_, true)) {
      console_.say(loss_of_folder());
    }
    return false;
  }

  std::string loss_of_folder() const {
    return fmt::format(
        "{} or its .shardrun/lock was deleted, moved or replaced, so this job writes nothing more there",
        launch_.output_dir.string());
  }

  void listen() {
    protocol::Sights sights{.inputs = launch_.inputs};
    if (has_remote_agents(launch_) && !launch_.program) folder_->mark(make_secret(), sights);
    const Credentials& credentials = door_.credentials;
    switchboard_ = std::make_unique<Switchboard>(
        *this, Switchboard::Options{.token = credentials.token,
                                    .lease = launch_.plan.timeouts().heartbeat,
                                    .sights = sights,
                                    .log_folder = log_folder(folder_->path()),
                                    .on_output = [this](const protocol::Output& output) { relay(output); }});
    std::vector<grpc::Service*> services = switchboard_->services();
    services.push_back(job_service_.get());
    server_.emplace(door_.listen, credentials, services);
    address_ = protocol::Address{door_.host, server_->address().port}.text();
    folder_->publish({.address = address_,
                      .token = credentials.token,
                      .read_token = credentials.read_token,
                      .certificate = credentials.certificate});
    if (has_remote_agents(launch_) && launch_.site.hosts.empty()) {
      console_.say(fmt::format("gathering the nodes at {}{}", address_,
                               door_.listen.is_wildcard() ? "" : ", and at no other address"));
    }
  }

  /// On the agent's thread.
  void run_agent(const AgentOptions& options) {
    const Visit visit =
        serve_job({server_->address().host, server_->address().port, door_.credentials.token}, options);
    if (!visit.code)
      post([this, visit] { handle(CoordinatorFailed{"its own agent cannot reach it at " + visit.reason}); });
  }

  void relay(const protocol::Output& output) {
    if (!folder_) return;
    folder_->append_to_log(output.rank, output.log);
    print_now(stdout, output.out);
    print_now(stderr, output.err);
  }

  void announce(const StartGeneration& start) {
    const std::string layout = describe_layout(start.slots);
    if (std::exchange(layout_, layout) == layout) return;
    const Slot& first = start.slots.front();
    if (start.generation > 0) {
      console_.say(
          fmt::format("going on with {}{}", layout, launch_.program ? "" : ", and the same global batch"));
    } else if (launch_.program) {
      console_.say(fmt::format("starting {}; logs in {}; coordinator at {}", layout,
                               log_folder(folder_->path()).string(), address_));
    } else {
      console_.say(fmt::format("starting {} ({}, {} each); coordinator at {}", layout,
                               first.gpu ? "cuda" : "cpu", counted(first.threads, "thread"), address_));
    }
  }

  void await_signal() {
    signals_.async_wait([this](const boost::system::error_code& cancelled, int signal) {
      if (cancelled) return;
      handle(signal == SIGINT ? Event(Interrupted{})
                              : Event(StopAsked{protocol::signal_name(signal), signal}));
      await_signal();
    });
  }

  void await_tick() {
    timer_.expires_after(std::chrono::ceil<Clock::duration>(launch_.plan.timeouts().tick_interval()));
    timer_.async_wait([this](const boost::system::error_code& cancelled) {
      if (cancelled) return;
      switchboard_->tick();
      trackers_.poll();
      handle(Tick{});
      await_tick();
    });
  }

  template <typename Order>
  void carry_out(const Order& order) {
    switchboard_->send(order);
  }

  void carry_out(const StartGeneration& start) {
    store_.reset(start.generation);
    folder_->prepare_logs();
    switchboard_->send(start);
    announce(start);
    if (launch_.program) folder_->begin(status());
  }

  void carry_out(const Say& say) { console_.say(say.line); }

  // A program has a console of its own.
  void carry_out(const protocol::Task& task) {
    if (!launch_.program) console_.show(task, now());
  }

  void carry_out(const protocol::TrainingBegan& began) {
    if (!launch_.program) folder_->begin_training(began, status());
    console_.show(began, now());
  }

  void carry_out(const protocol::StepMetrics& metrics) {
    stepped_ = true;
    if (!launch_.program) {
      folder_->record(metrics);
    } else if (const auto problem = folder_->record_if_possible(metrics)) {
      console_.say(*problem);
    }
    console_.show(metrics, now());
  }

  void carry_out(const protocol::Evaluation& evaluation) {
    if (launch_.program) return;
    folder_->record(evaluation);
    console_.show(evaluation, now());
  }

  void carry_out(const protocol::CheckpointSaved& saved) {
    try {
      if (launch_.program) folder_->set_resume_point(launch_.program->command, saved.path);
    } catch (const std::exception& error) {
      console_.say(error.what());
    }
    if (launch_.program) return;
    folder_->checkpoint_saved();
    console_.show(saved, now());
  }

  void carry_out(const EndJob& end) {
    store_.reset(std::nullopt);
    console_.close();
    if (launch_.program && stepped_ && folder_->is_held()) {
      console_.say(fmt::format("metrics, TensorBoard events and report.html are in {}{}",
                               folder_->path().string(),
                               launch_.temporary_output ? "; --log_dir names a more lasting folder" : ""));
    }
    last_status_ = status();
    protocol::JobStatus& last = *last_status_;
    ending_ = {
        .code = end.code, .stop_signal = end.stop_signal, .stood_still = !launch_.program && !stepped_};
    if (launch_.program && end.code == ExitCode::kSucceeded) folder_->clear_resume_point();
    std::optional<std::string> problem = record_end(end);
    const bool lost = !launch_.program && !folder_->is_held();
    if (last.state != protocol::JobState::kFailed &&
        (lost || (problem && end.code == ExitCode::kSucceeded))) {
      ending_.code = ExitCode::kFailed;
      last.state = protocol::JobState::kFailed;
      last.faults.push_back({.kind = protocol::FaultKind::kCoordinator,
                             .position = {.step = last.step},
                             .cause = lost ? loss_of_folder() : *problem});
      problem = record_end({.code = ending_.code});
    }
    const bool failed = last.state == protocol::JobState::kFailed;
    std::string last_words = problem ? fmt::format("{}: {}\n", failed ? "also" : "error", *problem) : "";
    const bool keeps_logs = !launch_.temporary_output || launch_.program;
    if (failed) last_words += failure_report(last.faults.back(), keeps_logs ? last.output_dir : "");
    print_now(stderr, last_words);
    if (!failed && !launch_.temporary_output && !launch_.program) {
      last_words = closing_report(end.code, last);
      print_now(stdout, last_words);
    }
    post([this, last_words] { leave(last_words); });
  }

  /// Returns what went wrong, if anything.
  std::optional<std::string> record_end(const EndJob& end) {
    try {
      folder_->end(end, *last_status_);
      return std::nullopt;
    } catch (const std::exception& error) {
      return error.what();
    }
  }

  /// A scheduler may kill this process as soon as another node's has ended, so the agents are dismissed last.
  void leave(const std::string& last_words) {
    block_stop_signals(true);
    narrator_.end();
    folder_.reset();
    try {
      if (launch_.site.on_end) launch_.site.on_end(ending_);
    } catch (const std::exception& error) {
      print_now(stderr, fmt::format("error: {}\n", error.what()));
    }
    switchboard_->close(ending_.code, last_words);
    closer_ = std::jthread([this] {
      // Agents and watchers get a moment to read their last messages, for which the job's thread must run on.
      server_->shut_down(std::chrono::seconds(2));
      io_.stop();
    });
  }

  const Launch& launch_;
  const FrontDoor door_;
  const Clock::time_point started_ = Clock::now();
  asio::io_context io_;
  asio::signal_set signals_{io_};
  asio::steady_timer timer_{io_};
  Coordinator coordinator_;
  Store store_;
  Console console_;
  /// Claimed only once signals are caught, so that none can leave it littered.
  std::optional<OutputFolder> folder_;
  std::unique_ptr<RunReports> reports_;
  Trackers trackers_{launch_.trackers, launch_.output_dir,
                     [this](const std::string& line) { console_.say(line); }};
  std::unique_ptr<Switchboard> switchboard_;
  Journal journal_;
  Narrator narrator_{journal_, [this] { return status(); }};
  const std::unique_ptr<grpc::Service> job_service_ = make_job_service(*this, door_.credentials, journal_);
  std::optional<Listener> server_;
  /// As others call it.
  std::string address_;
  std::string layout_;
  std::optional<protocol::JobStatus> last_status_;
  bool stepped_ = false;
  bool told_of_loss_ = false;
  Ending ending_;
  std::jthread closer_;
};

}  // namespace

Ending run_job(const Launch& launch, const std::optional<AgentOptions>& own_agent) {
  return JobRunner(launch).run(own_agent);
}

}  // namespace shardrun::launcher
