#pragma once

#include <string>
#include <vector>

#include "launcher/run/flags.h"
#include "launcher/system/this_host.h"

namespace shardrun::launcher {

/// What `accelerate launch` would do for a program, besides placing its processes.
struct AccelerateLaunch {
  /// An empty LOCAL_RANK asks for the variable to be left out.
  Environment variables;
  /// The program imports from the working folder.
  bool imports_from_here = false;
  std::vector<std::string> notes;
};

/// Restates Accelerate's flags and its file as the other flags of `arguments`, which win where they were
/// given too. Does nothing for a line without Accelerate's flags. Throws InputError.
AccelerateLaunch translate_accelerate(RunArguments& arguments, const Environment& environment);

}  // namespace shardrun::launcher
