#pragma once

#include <string>
#include <vector>

namespace shardrun::worker {

/// `shardrun export`, given the arguments after the command: `CHECKPOINT OUT [--dtype D]`. Returns the
/// exit code. Throws InputError.
int export_command(const std::vector<std::string>& arguments);

}  // namespace shardrun::worker
