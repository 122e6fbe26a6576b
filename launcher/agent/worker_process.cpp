#include "launcher/agent/worker_process.h"

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <memory>

#include <boost/scope/scope_exit.hpp>
#include <poll.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "launcher/output/own_files.h"
#include "launcher/system/this_host.h"
#include "proto/worker_process.h"
#include "runtime/base/files.h"

namespace shardrun::launcher {
namespace {

constexpr int kTailLines = 6;
/// Out of the way of the numbers that shell scripts redirect.
constexpr int kProgramLifeline = 61;

Descriptor copy_of(int descriptor, int least = 0) {
  Descriptor copy(::fcntl(descriptor, F_DUPFD_CLOEXEC, least));
  if (copy.get() < 0) throw_system_error("copy a descriptor for a worker");
  return copy;
}

Descriptor memory_file(const std::string& content) {
  Descriptor file(::memfd_create("shardrun", MFD_CLOEXEC));
  if (file.get() < 0 || ::pwrite(file.get(), content.data(), content.size(), 0) != std::ssize(content))
    throw_system_error("create memory to share with a worker");
  return file;
}

std::vector<std::string> environment_with(Environment variables) {
  variables.merge(own_environment());
  std::vector<std::string> entries;
  entries.reserve(variables.size());
  for (const auto& [name, value] : variables) entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

/// All that a child needs, made beforehand because the child must not allocate.
struct Birth {
  std::vector<char*> command;
  std::vector<char*> environment;
  /// By the child's numbers. These copies have higher ones, so putting one in its place overwrites no other.
  std::map<int, Descriptor> descriptors;
  int lifeline;
  /// Gets errno if the command cannot be run.
  Descriptor complaint;
  sigset_t blocked;
  /// These get their default action even if this process ignores them.
  sigset_t defaults;
};

/// Runs in the child, with all signals blocked. It shares its parent's memory, so it only makes system calls.
[[noreturn, gnu::noinline]] void become(const Birth& birth) {
  ::setsid();
  // Where a sandbox refuses these, a worker still ends itself when its stream to the coordinator breaks.
  if (::fcntl(birth.lifeline, F_SETSIG, SIGKILL) == 0 && ::fcntl(birth.lifeline, F_SETOWN, -::getpid()) == 0)
    ::fcntl(birth.lifeline, F_SETFL, O_ASYNC);

  for (int number = 1; number < NSIG; ++number) {
    struct sigaction action{};
    ::sigaction(number, nullptr, &action);
    if (action.sa_handler != SIG_IGN || sigismember(&birth.defaults, number) == 1) ::signal(number, SIG_DFL);
  }
  ::pthread_sigmask(SIG_SETMASK, &birth.blocked, nullptr);

  const auto place = [](const auto& entry) { return ::dup2(entry.second.get(), entry.first) >= 0; };
  if (std::ranges::all_of(birth.descriptors, place)) {
    // Given a path, execvpe would hand a program for another processor to the shell.
    const auto run = std::strchr(birth.command.front(), '/') != nullptr ? ::execve : ::execvpe;
    run(birth.command.front(), birth.command.data(), birth.environment.data());
  }
  const int error = errno;
  ::_exit(::write(birth.complaint.get(), &error, sizeof error) < 0 ? 1 : 0);
}

/// posix_spawn cannot set the lifeline, and fork would run gRPC's handlers.
pid_t start_child(const Birth& birth) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  const boost::scope::scope_exit unblock([&] { ::pthread_sigmask(SIG_SETMASK, &before, nullptr); });
  const pid_t pid = ::vfork();  // NOLINT(bugprone-unsafe-functions)
  if (pid == 0) become(birth);
  if (pid < 0) throw_system_error(fmt::format("start {}", birth.command.front()));
  return pid;
}

/// `descriptors` maps the child's numbers to ours. `lifeline` is one of ours.
pid_t spawn(const WorkerProcess::Options& options, const std::map<int, Descriptor>& descriptors,
            int lifeline) {
  std::vector<std::string> command = options.command;
  std::vector<std::string> environment = environment_with(options.environment);
  const int high = descriptors.rbegin()->first + 1;
  Pipe complaints = Pipe::open();
  Birth birth{.command = c_strings(command),
              .environment = c_strings(environment),
              .lifeline = lifeline,
              .complaint = copy_of(complaints.write_end.get(), high),
              .blocked = protocol::stop_signal_set(),
              .defaults = protocol::stop_signal_set()};
  for (const auto& [theirs, ours] : descriptors) birth.descriptors[theirs] = copy_of(ours.get(), high);
  if (options.on_output) {
    sigemptyset(&birth.blocked);
    sigaddset(&birth.defaults, SIGPIPE);
    sigaddset(&birth.defaults, SIGXFSZ);
  }

  const pid_t pid = start_child(birth);
  birth.complaint = Descriptor();
  complaints.write_end = Descriptor();
  int error = 0;
  while (::read(complaints.read_end.get(), &error, sizeof error) < 0 && errno == EINTR) continue;
  if (error == 0) return pid;
  ::waitpid(pid, nullptr, 0);
  throw_system_error("start " + command.front(), error);
}

}  // namespace

std::filesystem::path worker_program() {
  const char* chosen = std::getenv("SHARDRUN_WORKER");
  std::filesystem::path program =
      chosen != nullptr ? chosen : std::filesystem::path(own_program()).parent_path() / "shardrun-worker";
  if (::access(program.c_str(), X_OK) != 0) throw_system_error("run " + program.string());
  return std::filesystem::absolute(program);
}

WorkerProcess::WorkerProcess(const Options& options) : log_(options.log) {
  std::map<int, Descriptor> descriptors = open_streams(options);
  Pipe lifeline = Pipe::open();
  const int held = lifeline.read_end.get();
  descriptors[options.on_output ? kProgramLifeline : protocol::kLifelineDescriptor] =
      std::move(lifeline.read_end);
  pid_ = spawn(options, descriptors, held);
  lifeline_ = std::move(lifeline.write_end);
}

/// By the child's numbers.
std::map<int, Descriptor> WorkerProcess::open_streams(const Options& options) {
  std::map<int, Descriptor> streams;
  if (options.input) streams[STDIN_FILENO] = memory_file(*options.input);
  if (options.on_output) {
    Pipe out = Pipe::open();
    Pipe err = Pipe::open();
    streams[STDOUT_FILENO] = std::move(out.write_end);
    streams[STDERR_FILENO] = std::move(err.write_end);
    pump_ = std::make_unique<OutputPump>(std::move(out.read_end), std::move(err.read_end), options.on_output);
    return streams;
  }
  const File log(log_, O_WRONLY | O_CREAT | O_APPEND);
  log.write_at(log.size(), std::as_bytes(std::span(options.banner)));
  log_start_ = log.size();
  streams[STDOUT_FILENO] = copy_of(log.descriptor());
  streams[STDERR_FILENO] = copy_of(log.descriptor());
  position_ = memory_file(std::string(sizeof(protocol::SharedPosition), '\0'));
  streams[protocol::kPositionDescriptor] = copy_of(position_.get());
  return streams;
}

void WorkerProcess::kill(int signal) {
  // Once the child is reaped, its number may be someone else's.
  if (reaped_) return;
  ::kill(-pid_, signal);
  winding_up_ = signal != SIGKILL;
  if (winding_up_) ::kill(-pid_, SIGCONT);
  if (pump_) pump_->hurry();
}

std::optional<std::variant<Suspended, protocol::Exit>> WorkerProcess::poll() {
  if (reaped_) return std::nullopt;
  siginfo_t change{};
  if (::waitid(P_PID, pid_, &change, WSTOPPED | WCONTINUED | WNOHANG) == 0 && change.si_pid != 0) {
    return Suspended{change.si_code != CLD_CONTINUED};
  }
  if (::waitid(P_PID, pid_, &change, WEXITED | WNOHANG | WNOWAIT) != 0 || change.si_pid == 0)
    return std::nullopt;
  // The lifeline reports an error once no process holds its other end.
  if (pollfd held{.fd = lifeline_.get()}; winding_up_ && ::poll(&held, 1, 0) == 0) return std::nullopt;
  kill();
  ::waitpid(pid_, nullptr, 0);
  reaped_ = true;
  const bool by_signal = change.si_code != CLD_EXITED;
  return protocol::Exit{
      .code = by_signal ? 0 : change.si_status,
      .signal = by_signal ? change.si_status : 0,
      .position = last_position(),
      .log_tail = pump_ ? last_lines(pump_->finish(), kTailLines) : last_lines(log_, log_start_, kTailLines)};
}

protocol::Position WorkerProcess::last_position() const {
  void* memory = ::mmap(nullptr, sizeof(protocol::SharedPosition), PROT_READ, MAP_SHARED, position_.get(), 0);
  if (memory == MAP_FAILED) return {};
  const protocol::Position position = static_cast<const protocol::SharedPosition*>(memory)->load();
  ::munmap(memory, sizeof(protocol::SharedPosition));
  return position;
}

}  // namespace shardrun::launcher
