#include "launcher/system/this_host.h"

#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>

#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include "launcher/system/descriptor.h"

namespace shardrun::launcher {
namespace {

constexpr int kPatienceMilliseconds = 30'000;

/// Returns whether the end came in time.
bool read_to_end(int descriptor, std::string& text) {
  std::array<char, 4096> buffer{};
  while (true) {
    pollfd waited{.fd = descriptor, .events = POLLIN};
    const int ready = ::poll(&waited, 1, kPatienceMilliseconds);
    if (ready == 0) return false;
    const ssize_t count = ready > 0 ? ::read(descriptor, buffer.data(), buffer.size()) : -1;
    if (count > 0) {
      text.append(buffer.data(), count);
    } else if (count == 0 || errno != EINTR) {
      return true;
    }
  }
}

}  // namespace

Environment own_environment() {
  Environment variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::size_t equals = text.find('=');
    if (equals != std::string_view::npos) variables.emplace(text.substr(0, equals), text.substr(equals + 1));
  }
  return variables;
}

std::string variable(const Environment& environment, const std::string& name) {
  const auto found = environment.find(name);
  return found == environment.end() ? "" : found->second;
}

std::string own_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string host_name() {
  std::array<char, 256> name{};
  return ::gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "localhost";
}

std::string own_program() { return std::filesystem::read_symlink("/proc/self/exe"); }

std::vector<char*> c_strings(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

Answer ask(std::vector<std::string> command) {
  Pipe output = Pipe::open();
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
    posix_spawn_file_actions_adddup2(&files, output.write_end.get(), stream);
  }
  pid_t pid = 0;
  const int error =
      ::posix_spawnp(&pid, command[0].c_str(), &files, nullptr, c_strings(command).data(), environ);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) {
    return {.text = fmt::format("cannot run {}: {}", command[0], std::generic_category().message(error))};
  }

  output.write_end = Descriptor();
  Answer answer;
  if (!read_to_end(output.read_end.get(), answer.text)) {
    ::kill(pid, SIGKILL);
    answer.text += command[0] + " did not answer";
  }
  int status = -1;
  while (::waitpid(pid, &status, 0) < 0 && errno == EINTR) continue;
  answer.succeeded = status == 0;
  answer.text.erase(answer.text.find_last_not_of('\n') + 1);
  return answer;
}

}  // namespace shardrun::launcher
