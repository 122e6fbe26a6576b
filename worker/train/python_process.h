#pragma once

#include <string>
#include <vector>

namespace shardrun::worker {

/// Replaces this process with a Python one that runs the same worker; see Note [Hosted models].
class PythonProcess {
 public:
  /// `words` are the worker's command and its arguments. Throws InputError if there is no such Python.
  explicit PythonProcess(const std::vector<std::string>& words);

  [[noreturn]] void become();

 private:
  std::vector<std::string> command_;
};

}  // namespace shardrun::worker
