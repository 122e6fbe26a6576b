#pragma once

#include <chrono>
#include <filesystem>
#include <string>
#include <vector>

#include "proto/agent_types.h"

namespace shardrun::launcher {

/// Runs this agent's checks before a job starts. `host` is its own name. It gives up on a peer or a file
/// after `patience`.
std::vector<protocol::Finding> run_checks(const std::string& host, const std::vector<protocol::Peer>& peers,
                                          const protocol::Sights& sights, std::chrono::milliseconds patience);

/// Opens the file's folders, without which NFS may claim for up to a minute that a new file does not exist.
void refresh_view_of(const std::filesystem::path& file);

}  // namespace shardrun::launcher
