#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "runtime/base/files.h"

namespace shardrun::weights {

struct Stretch {
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
};

/// Where the content of each of a zip archive's files lies, by its name. Throws InputError, also for an
/// archive that is compressed, since that cannot be read by ranges.
std::map<std::string, Stretch> list_zip(const File& file);

}  // namespace shardrun::weights
