#include "launcher/output/trackers.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <utility>

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "launcher/output/records.h"
#include "launcher/system/descriptor.h"
#include "launcher/system/this_host.h"
#include "proto/worker_process.h"
#include "runtime/base/python.h"

namespace shardrun::launcher {
namespace {

/// The process reads on a thread of its own, so this much piles up only if it is frozen.
constexpr std::size_t kMaxUnsentBytes = 32 << 20;
constexpr std::chrono::seconds kTimeToFinish(60);
/// For a tracker that has had a problem, and for a job that somebody wants gone.
constexpr std::chrono::seconds kShortTimeToFinish(10);

/// `socket` becomes its standard input. A scheduler signals every process of a job, and this one must live to
/// report the stop, so those signals are blocked. Its output is dropped, since it could hold a secret.
pid_t spawn_tracker(std::vector<std::string> command, int socket) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, socket, STDIN_FILENO);
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO})
    posix_spawn_file_actions_addopen(&files, stream, "/dev/null", O_WRONLY, 0);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  const sigset_t blocked = protocol::stop_signal_set();
  posix_spawnattr_setsigmask(&attributes, &blocked);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
  pid_t pid = 0;
  const int error =
      ::posix_spawn(&pid, command[0].c_str(), &files, &attributes, c_strings(command).data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) throw_system_error("start " + command[0], error);
  return pid;
}

}  // namespace

/// One tracker's process. It gets lines of an event's name and its JSON, and answers with lines that start
/// with "note" or "problem", and at last with "done".
class Trackers::Client {
 public:
  Client(std::string name, const std::filesystem::path& output_dir, const Tell& say)
      : name_(std::move(name)), say_(say) {
    try {
      const std::optional<std::filesystem::path> package = python_package();
      if (!package) throw Error("this shardrun was built or installed without its Python package");
      std::array<int, 2> ends{};
      if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
        throw_system_error("create a socket");
      socket_ = Descriptor(ends[0]);
      const Descriptor theirs(ends[1]);
      pid_ = spawn_tracker({python_executable(), *package / "trackers/report.py", name_, output_dir},
                           theirs.get());
    } catch (const std::exception& error) {
      complain(error.what());
    }
  }
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client() { end(); }

  bool is_running() const { return pid_ != 0; }
  bool has_had_problem() const { return has_had_problem_; }

  void send(const std::string& line) {
    if (!is_running()) return;
    unsent_ += line;
    poll();
    if (unsent_.size() > kMaxUnsentBytes) give_up("its process has stopped reading");
  }

  void poll() {
    if (!is_running()) return;
    if (!unsent_.empty()) {
      const ssize_t sent = ::send(socket_.get(), unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
      if (sent > 0) unsent_.erase(0, sent);
    }
    std::array<char, 4096> buffer{};
    const ssize_t count = ::recv(socket_.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR))
      return give_up("its process has died");
    received_.append(buffer.data(), std::max<ssize_t>(count, 0));
    for (std::size_t stop = received_.find('\n'); stop != std::string::npos; stop = received_.find('\n')) {
      take(received_.substr(0, stop));
      received_.erase(0, stop + 1);
    }
  }

  void give_up(const std::string& cause) {
    if (is_running()) complain(cause);
    end();
  }

 private:
  void take(const std::string& line) {
    const std::string text = line.substr(line.find(' ') + 1);
    if (line.starts_with("note ")) say_(fmt::format("{}: {}", name_, text));
    if (line.starts_with("problem ")) complain(text);
    if (line == "done") end();
  }

  void complain(const std::string& cause) {
    if (!std::exchange(has_had_problem_, true))
      say_(fmt::format("{} may lack this job's metrics, which are all in output_dir: {}", name_, cause));
  }

  /// Does not wait for the process, which may be stuck in the kernel. The launcher's exit reaps it.
  void end() {
    if (!is_running()) return;
    ::kill(-pid_, SIGKILL);
    ::waitpid(std::exchange(pid_, 0), nullptr, WNOHANG);
    unsent_.clear();
  }

  std::string name_;
  const Tell& say_;
  Descriptor socket_;
  pid_t pid_ = 0;
  std::string unsent_;
  std::string received_;
  bool has_had_problem_ = false;
};

Trackers::Trackers(std::vector<std::string> names, std::filesystem::path output_dir, Tell say)
    : names_(std::move(names)), output_dir_(std::move(output_dir)), say_(std::move(say)) {}

Trackers::~Trackers() = default;

void Trackers::observe(const Action& action) {
  if (names_.empty()) return;
  if (const auto* began = std::get_if<protocol::TrainingBegan>(&action)) {
    send("begin", fmt::format("{{\"step\":{}}}", began->finished_steps));
  } else if (const auto* metrics = std::get_if<protocol::StepMetrics>(&action)) {
    send("step", to_json(*metrics));
  } else if (const auto* evaluation = std::get_if<protocol::Evaluation>(&action)) {
    send("evaluation", to_json(*evaluation));
  } else if (const auto* end = std::get_if<EndJob>(&action)) {
    const bool succeeded = end->code == ExitCode::kSucceeded;
    const bool stopped = end->code == ExitCode::kStopped || end->code == ExitCode::kQuit;
    // A job that has failed before it had anything to report leaves no run.
    if (succeeded || !clients_.empty())
      send(succeeded ? "succeeded"
           : stopped ? "stopped"
                     : "failed",
           to_json(protocol::Evaluation{.results = end->results}));
    patience_ = stopped ? kShortTimeToFinish : kTimeToFinish;
    // The cause of a failure must stay the console's last line.
    if (!succeeded && !stopped) say_ = [](const std::string& /*line*/) {};
  }
}

void Trackers::send(const char* event, const std::string& json) {
  if (clients_.empty()) {
    for (const std::string& name : names_) clients_.emplace_back(name, output_dir_, say_);
  }
  for (Client& client : clients_) client.send(fmt::format("{} {}\n", event, json));
}

void Trackers::poll() {
  for (Client& client : clients_) client.poll();
}

void Trackers::finish(const std::function<bool()>& pause) {
  const auto start = std::chrono::steady_clock::now();
  while (std::ranges::any_of(clients_, &Client::is_running)) {
    const bool interrupted = pause();
    for (Client& client : clients_) {
      client.poll();
      const std::chrono::seconds limit = client.has_had_problem() ? kShortTimeToFinish : patience_;
      if (interrupted) client.give_up("it was interrupted before it had sent them");
      if (std::chrono::steady_clock::now() - start > limit)
        client.give_up(fmt::format("it had not finished {} s after the job", limit.count()));
    }
  }
}

}  // namespace shardrun::launcher
