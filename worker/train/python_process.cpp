#include "worker/train/python_process.h"

#include <cerrno>
#include <cstdio>
#include <system_error>

#include <unistd.h>

#include "runtime/base/error.h"
#include "runtime/base/program.h"
#include "runtime/base/python.h"

namespace shardrun::worker {

PythonProcess::PythonProcess(const std::vector<std::string>& words) {
  const std::optional<std::filesystem::path> package = python_package();
  if (!package) {
    throw InputError(
        "the model is not built in, so it runs in Python, but this installation lacks shardrun's Python "
        "package; install shardrun again");
  }
  command_ = {python_executable(), *package / "worker/start.py", program_path()};
  command_.insert(command_.end(), words.begin(), words.end());
}

void PythonProcess::become() {
  std::vector<char*> arguments;
  arguments.reserve(command_.size() + 1);
  for (std::string& word : command_) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  std::fflush(nullptr);
  ::execv(arguments[0], arguments.data());
  throw Error("cannot run {}: {}", command_[0], std::generic_category().message(errno));
}

}  // namespace shardrun::worker
