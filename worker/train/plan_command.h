#pragma once

#include <string>
#include <vector>

namespace shardrun::worker {

/// `shardrun plan`. Throws InputError.
int plan_command(const std::vector<std::string>& words);

}  // namespace shardrun::worker
