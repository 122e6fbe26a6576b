#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace shardrun {

/// How far a long piece of work has come. Cheap enough to call often; `total` is 0 when unknown.
using Progress = std::function<void(std::string_view what, std::int64_t done, std::int64_t total)>;

/// One line that the user should see.
using Notify = std::function<void(const std::string& line)>;

inline void ignore_progress(std::string_view /*what*/, std::int64_t /*done*/, std::int64_t /*total*/) {}

}  // namespace shardrun
