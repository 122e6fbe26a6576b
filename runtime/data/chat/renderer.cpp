#include "runtime/data/chat/renderer.h"

#include <array>
#include <cerrno>
#include <csignal>
#include <string>
#include <system_error>

#include <nlohmann/json.hpp>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "runtime/base/error.h"
#include "runtime/base/python.h"

namespace shardrun::data {
namespace {

/// Where the script expects its socket. Its standard output will not do, since Python's start-up files may
/// print.
constexpr int kScriptSocket = 3;

bool send_line(int socket, std::string_view line) {
  while (!line.empty()) {
    const ssize_t sent = ::send(socket, line.data(), line.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    if (sent > 0) line.remove_prefix(sent);
  }
  return true;
}

bool receive_line(int socket, std::string& line) {
  std::array<char, 1 << 14> block{};
  while (!line.ends_with('\n')) {
    const ssize_t count = ::recv(socket, block.data(), block.size(), 0);
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
    if (count > 0) line.append(block.data(), count);
  }
  return true;
}

}  // namespace

Renderer::Renderer() {
  std::string python = python_executable().string();
  std::string script = (python_package().value_or("") / "chat/__main__.py").string();
  if (!python_package() || !std::filesystem::exists(script))
    throw InputError("chat templates need shardrun's Python package, which this installation lacks");
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw Error("cannot open a socket to Python: {}", std::generic_category().message(errno));
  socket_ = Descriptor(ends[0]);
  const Descriptor far_end(ends[1]);

  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, far_end.get(), kScriptSocket);
  const std::array<char*, 3> arguments{python.data(), script.data(), nullptr};
  const int failure = ::posix_spawn(&process_, python.c_str(), &actions, nullptr, arguments.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) {
    throw InputError("cannot start {} for the chat template: {}", python,
                     std::generic_category().message(failure));
  }
}

Renderer::~Renderer() {
  ::kill(process_, SIGKILL);
  while (::waitpid(process_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

nlohmann::json Renderer::ask(const nlohmann::json& request) {
  std::string answer;
  const std::string line = request.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
  if (send_line(socket_.get(), line) && receive_line(socket_.get(), answer))
    return nlohmann::json::parse(answer);
  throw Error("the Python process that renders the chat template has ended; the worker's log may say why");
}

}  // namespace shardrun::data
