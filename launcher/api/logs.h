#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <optional>
#include <string_view>

namespace shardrun::launcher {

struct LogsOptions {
  std::optional<int> rank;
  std::optional<std::size_t> tail;
  bool follow = false;
};

/// Takes whole lines of one rank, or a piece of a line that is longer than kLogChunkBytes.
using LogSink = std::function<void(int rank, std::string_view text)>;

inline constexpr std::size_t kLogChunkBytes = 64 << 10;

/// Passes on the logs in an output folder, holding one chunk at a time. With `follow`, it goes on until
/// `may_grow` is false. Throws InputError if no rank that was asked for has a log.
void read_logs(const std::filesystem::path& output_dir, const LogsOptions& options,
               const std::function<bool()>& may_grow, const LogSink& sink);

}  // namespace shardrun::launcher
