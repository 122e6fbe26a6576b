#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/run/flags.h"
#include "launcher/system/this_host.h"

namespace shardrun::launcher {

/// How a program is started.
struct CommandLine {
  /// All that comes before the program's own arguments.
  std::vector<std::string> head;
  bool is_python = false;
};

/// Looks a program up as a shell does. Links stay as they are, since a virtual environment's Python is one.
std::optional<std::string> find_executable(const std::string& name, const Environment& environment);

/// Chooses between Python and the program itself. Other hosts get this host's Python, by its whole path.
/// With `runs_here`, throws InputError if the program is not on this host.
CommandLine command_line_of(const RunArguments& arguments, const Environment& environment, bool runs_here);

}  // namespace shardrun::launcher
