#include "runtime/base/input_limits.h"

#include <array>
#include <cerrno>
#include <fstream>
#include <system_error>

#include "runtime/base/error.h"
#include "runtime/base/json_extent.h"

namespace shardrun {

std::string read_file_within(const std::filesystem::path& path, std::size_t max_bytes) {
  const auto check = [&](std::uintmax_t bytes) {
    if (bytes <= max_bytes) return;
    throw InputError("{} is larger than {} MiB, the limit for such a file", path.string(), max_bytes >> 20);
  };
  const auto fail = [&](const char* action) {
    throw InputError("cannot {} {}: {}", action, path.string(), std::generic_category().message(errno));
  };
  std::string content;
  std::error_code sizeless;
  if (const std::uintmax_t bytes = std::filesystem::file_size(path, sizeless); !sizeless) {
    check(bytes);
    content.reserve(bytes);
  }
  std::ifstream file(path, std::ios::binary);
  if (!file) fail("open");
  for (std::array<char, 1 << 16> block{}; file.read(block.data(), block.size()).gcount() > 0;) {
    check(content.size() + file.gcount());
    content.append(block.data(), file.gcount());
  }
  if (file.bad()) fail("read");
  return content;
}

void check_json_limits(std::string_view text, std::string_view name, std::size_t max_values) {
  const JsonExtent extent = json_extent(text);
  if (extent.too_deep) throw InputError("{} is nested more than {} deep", name, kMaxNesting);
  if (extent.values > max_values) throw InputError("{} has more than {} values, the limit", name, max_values);
}

std::string read_json_file(const std::filesystem::path& path) {
  std::string text = read_file_within(path, kMaxJsonBytes);
  check_json_limits(text, path.string());
  return text;
}

}  // namespace shardrun
