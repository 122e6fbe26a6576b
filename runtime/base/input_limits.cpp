#include "runtime/base/input_limits.h"

#include "runtime/base/error.h"
#include "runtime/base/files.h"

namespace shardrun {

JsonExtent json_extent(std::string_view text) {
  int depth = 0;
  std::size_t values = 0;
  bool in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\n') return {.bytes = at, .values = values};
      if (c == '\\') ++at;
    } else if (c == ',') {
      ++values;
    } else if (c == '{' || c == '[') {
      ++values;
      if (++depth > kMaxNesting) return {.bytes = at, .values = values, .too_deep = true};
    } else if ((c == '}' || c == ']') && --depth == 0) {
      return {.bytes = at + 1, .values = values};
    }
  }
  return {.values = values};
}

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
