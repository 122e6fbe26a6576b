#pragma once

#include <chrono>
#include <filesystem>
#include <string>
#include <vector>

#include "proto/agent_types.h"

namespace shardrun::launcher {

/// An agent's part of a preflight. `host` is its name. It gives up on a peer or a file after `patience`.
std::vector<protocol::Finding> run_checks(const std::string& host, const std::vector<protocol::Peer>& peers,
                                          const protocol::Sights& sights, std::chrono::milliseconds patience);

/// NFS remembers for up to a minute that a file did not exist, unless its folders are opened.
void refresh_view_of(const std::filesystem::path& file);

}  // namespace shardrun::launcher
