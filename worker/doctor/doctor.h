#pragma once

#include <string>
#include <vector>

namespace shardrun::worker {

/// `shardrun doctor [--json]`. Returns 0, or ends the process with exit code 1 if a self-test failed.
int doctor_command(const std::vector<std::string>& arguments);

}  // namespace shardrun::worker
