#pragma once

#include <cstdint>
#include <optional>

#include "runtime/data/request.h"

namespace shardrun::data {

struct CacheKey {
  /// A hash of the settings and the files' names.
  std::uint64_t subject = 0;
  /// A hash of the state of those files and of this program. It outdates all other versions of the same
  /// subject.
  std::uint64_t version = 0;

  bool operator==(const CacheKey&) const = default;
};

/// Unset when a data file is not a regular one, and so may differ each time it is read.
std::optional<CacheKey> cache_key(const Request& request);

}  // namespace shardrun::data
