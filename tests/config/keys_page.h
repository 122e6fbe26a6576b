#pragma once

#include <string>

namespace shardrun::config {

/// The content of docs/keys.md, from the key table.
std::string key_reference();

}  // namespace shardrun::config
