#include "runtime/base/input_limits.h"

#include "runtime/base/error.h"
#include "runtime/base/files.h"
#include "runtime/base/json_extent.h"

namespace shardrun {

void check_json_limits(std::string_view text, std::string_view name, std::size_t max_values) {
  const JsonExtent extent = json_extent(text);
  if (extent.too_deep) throw InputError("{} is nested more than {} deep", name, kMaxNesting);
  if (extent.values > max_values) throw InputError("{} has more than {} values, the limit", name, max_values);
}

std::string read_json_file(const std::filesystem::path& path) {
  std::string text = read_file(path, kMaxJsonBytes);
  check_json_limits(text, path.string());
  return text;
}

}  // namespace shardrun
