#include "launcher/agent/worker_process.h"

#include <csignal>
#include <cstdlib>
#include <memory>

#include <boost/scope/scope_exit.hpp>
#include <poll.h>
#include <spawn.h>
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

/// `descriptors` maps the child's numbers to ours.
pid_t spawn(const WorkerProcess::Options& options, const std::map<int, Descriptor>& descriptors) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  const boost::scope::scope_exit destroy_files([&] { posix_spawn_file_actions_destroy(&files); });
  // Copies with high numbers, so that putting one in its place cannot overwrite another.
  std::vector<Descriptor> copies;
  for (const auto& [theirs, ours] : descriptors) {
    copies.push_back(copy_of(ours.get(), descriptors.rbegin()->first + 1));
    posix_spawn_file_actions_adddup2(&files, copies.back().get(), theirs);
  }

  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t blocked = protocol::stop_signal_set();
  sigset_t defaults = blocked;
  if (options.on_output) {
    sigemptyset(&blocked);
    sigaddset(&defaults, SIGPIPE);
    sigaddset(&defaults, SIGXFSZ);
  }
  posix_spawnattr_setsigmask(&attributes, &blocked);
  posix_spawnattr_setsigdefault(&attributes, &defaults);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  std::vector<std::string> command = options.command;
  std::vector<std::string> environment = environment_with(options.environment);
  pid_t pid = 0;
  const int error = ::posix_spawnp(&pid, command.front().c_str(), &files, &attributes,
                                   c_strings(command).data(), c_strings(environment).data());
  posix_spawnattr_destroy(&attributes);
  if (error != 0) throw_system_error("start " + command.front(), error);
  return pid;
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
  pid_ = spawn(options, descriptors);
  // Where a sandbox refuses these, a worker still ends itself when its stream to the coordinator breaks.
  if (::fcntl(held, F_SETSIG, SIGKILL) == 0 && ::fcntl(held, F_SETOWN, -pid_) == 0)
    ::fcntl(held, F_SETFL, O_ASYNC);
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
