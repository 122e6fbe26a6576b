#pragma once

#include <map>
#include <string>
#include <vector>

/// What the launcher can find out on the host where it runs.
namespace shardrun::launcher {

using Environment = std::map<std::string, std::string>;

Environment own_environment();

/// Empty if it is unset.
std::string variable(const Environment& environment, const std::string& name);
std::string own_variable(const char* name);

std::string host_name();
std::string own_program();

/// Returns pointers into `strings` and then a null, which is the form that exec takes.
std::vector<char*> c_strings(std::vector<std::string>& strings);

struct Answer {
  bool succeeded = false;
  /// Both streams, less the last line end; or why the command could not be run.
  std::string text;
};

/// Runs a short command from PATH to its end, or kills it after half a minute.
Answer ask(std::vector<std::string> command);

}  // namespace shardrun::launcher
