#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "runtime/base/files.h"

namespace shardrun::hub {

/// On the hub, a large file's ETag is its SHA-256 and a small one's its hash in git. A mirror's may be
/// anything.
bool is_hash(std::string_view etag);

/// Whether the file's content has the hash that `etag` is. `reading` is told how many bytes have been read.
bool has_hash(const File& file, std::string_view etag,
              const std::function<void(std::int64_t bytes)>& reading);

}  // namespace shardrun::hub
