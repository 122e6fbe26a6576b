#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

/// Slurm's compressed lists. `name` is for messages. Both functions throw InputError.
namespace shardrun::launcher {

inline constexpr std::size_t kMaxHosts = 65536;

/// "n[08-10],gpu3" is n08, n09, n10 and gpu3.
std::vector<std::string> expand_host_list(std::string_view list, std::string_view name);

/// "4(x2),1" is 4, 4 and 1.
std::vector<int> expand_counts(std::string_view list, std::string_view name);

}  // namespace shardrun::launcher
