#include "runtime/base/input_limits.h"

#include "runtime/base/error.h"
#include "runtime/base/files.h"

namespace shardrun {
namespace {

/// transformers 4 saved a bare Infinity, as in Mamba 2's time_step_limit. That is no JSON, so it gets the tag
/// that transformers 5 gives it.
std::string with_tagged_floats(std::string_view text) {
  std::string result;
  bool in_string = false;
  while (!text.empty()) {
    std::string_view item = text.substr(0, in_string && text[0] == '\\' ? 2 : 1);
    if (item == "\"") in_string = !in_string;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (!in_string && text.starts_with(word)) item = word;
    }
    result +=
        in_string || item.size() == 1 ? std::string(item) : fmt::format(R"({{"__float__": "{}"}})", item);
    text.remove_prefix(item.size());
  }
  return result;
}

}  // namespace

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
  if (path.filename().string().ends_with("config.json")) text = with_tagged_floats(text);
  check_json_limits(text, path.string());
  return text;
}

}  // namespace shardrun
