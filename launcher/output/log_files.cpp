#include "launcher/output/log_files.h"

#include <algorithm>
#include <charconv>
#include <fstream>

#include <fmt/format.h>

namespace shardrun::launcher {

std::filesystem::path log_folder(const std::filesystem::path& output_dir) { return output_dir / "logs"; }

std::filesystem::path log_file(const std::filesystem::path& log_folder, int rank) {
  return log_folder / fmt::format("rank-{}.log", rank);
}

std::vector<int> ranks_with_logs(const std::filesystem::path& log_folder) {
  std::vector<int> ranks;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(log_folder, missing)) {
    const std::string name = entry.path().filename();
    int rank = -1;
    std::from_chars(name.data() + (name.find('-') + 1), name.data() + name.size(), rank);
    if (entry.path() == log_file(log_folder, rank)) ranks.push_back(rank);
  }
  std::ranges::sort(ranks);
  return ranks;
}

std::string last_lines(const std::filesystem::path& file, std::int64_t start, int count) {
  constexpr std::int64_t kMaxBytes = 2048;
  std::ifstream in(file, std::ios::ate | std::ios::binary);
  const std::int64_t size = in.tellg();
  std::string text(std::clamp<std::int64_t>(size - start, 0, kMaxBytes), '\0');
  if (!in.seekg(size - std::ssize(text)).read(text.data(), std::ssize(text))) return {};
  return last_lines(std::move(text), count);
}

std::string last_lines(std::string text, int count) {
  text.erase(text.find_last_not_of('\n') + 1);
  for (std::size_t at = text.size(); at-- > 0;) {
    if (text[at] == '\n' && --count == 0) return text.substr(at + 1);
  }
  return text;
}

}  // namespace shardrun::launcher
