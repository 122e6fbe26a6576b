#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

/// DeepSpeed's hostfiles and filters. Every function throws InputError.
namespace shardrun::launcher {

struct Host {
  /// As ssh takes it: a name, an address, or either after "USER@".
  std::string name;
  /// One for each worker, ascending. On a host with GPUs, their numbers.
  std::vector<int> slots;

  bool operator==(const Host&) const = default;
};

/// Slots 0 to `count` - 1.
std::vector<int> first_slots(int count);

/// Lines of `HOST slots=N`.
std::vector<Host> read_hostfile(const std::filesystem::path& path);

struct HostFilter {
  /// Each is `HOST[:SLOT,...]`, joined by `@`. At most one of the two is given.
  std::string include;
  std::string exclude;
  int least_hosts = 1;
  /// These limit the job to the first hosts, and to the first slots of each.
  std::optional<int> most_hosts;
  std::optional<int> slots;
};

/// Keeps the order, and drops hosts that have no slot left.
std::vector<Host> select_hosts(std::vector<Host> hosts, const HostFilter& filter);

}  // namespace shardrun::launcher
