#include "launcher/api/logs.h"

#include <algorithm>
#include <chrono>
#include <fstream>
#include <map>
#include <thread>

#include "launcher/core/faults.h"
#include "launcher/output/own_files.h"
#include "runtime/base/error.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr auto kChunk = static_cast<std::int64_t>(kLogChunkBytes);

/// One rank's log, up to the size that it had when it was opened. To follow a log, open it again, since only
/// that makes NFS look for new content.
class OpenLog {
 public:
  explicit OpenLog(const fs::path& file) : in_(file, std::ios::binary | std::ios::ate), size_(in_.tellg()) {}

  std::int64_t start_of_last(std::size_t lines) {
    if (lines == 0) return std::max<std::int64_t>(size_, 0);
    // The last byte belongs to the last line, whether it is a newline or not.
    for (std::int64_t end = size_ - 1; end > 0; end -= kChunk) {
      const std::int64_t start = std::max<std::int64_t>(end - kChunk, 0);
      const std::string text = read(start, end);
      for (std::int64_t at = std::ssize(text); at-- > 0;) {
        if (text[at] == '\n' && --lines == 0) return start + at + 1;
      }
    }
    return 0;
  }

  /// Moves `offset` past the chunk, which is empty if there is none. A line that is still being written
  /// waits, unless this is the `last` look.
  std::string next_chunk(std::int64_t& offset, bool last) {
    std::string text = read(offset, std::min(offset + kChunk, size_));
    const std::size_t whole_lines = text.rfind('\n') + 1;
    if (whole_lines > 0 || (!last && text.size() < kLogChunkBytes)) text.resize(whole_lines);
    offset += std::ssize(text);
    if (last && offset == size_ && !text.empty() && !text.ends_with('\n')) text += '\n';
    return text;
  }

 private:
  std::string read(std::int64_t start, std::int64_t end) {
    if (end <= start) return {};
    std::string text(end - start, '\0');
    in_.seekg(start).read(text.data(), std::ssize(text));
    text.resize(in_.gcount());
    return text;
  }

  std::ifstream in_;
  const std::int64_t size_;
};

[[noreturn]] void throw_no_logs(const fs::path& output_dir, const LogsOptions& options) {
  const std::vector<int> ranks = ranks_with_logs(log_folder(output_dir));
  if (ranks.empty() || !options.rank)
    throw InputError("{} has no logs; name a job's output_dir", output_dir.string());
  throw InputError("--rank is {}, but {} has the logs of {}", *options.rank, log_folder(output_dir).string(),
                   describe_ranks(ranks));
}

}  // namespace

void read_logs(const fs::path& output_dir, const LogsOptions& options, const std::function<bool()>& may_grow,
               const LogSink& sink) {
  const fs::path folder = log_folder(output_dir);
  std::map<int, std::int64_t> offsets;
  for (bool first = true, last = false; !last; first = false) {
    last = !options.follow || !may_grow();
    const std::vector<int> ranks = ranks_with_logs(folder);
    for (const int rank : ranks) {
      if (options.rank && rank != options.rank) continue;
      OpenLog log(log_file(folder, rank));
      std::int64_t& offset = offsets[rank];
      if (first && options.tail) offset = log.start_of_last(*options.tail);
      for (std::string text; !(text = log.next_chunk(offset, last)).empty();) sink(rank, text);
    }
    // The more files there are, the less often they are looked at.
    if (!last)
      std::this_thread::sleep_for(std::clamp<std::chrono::milliseconds>(1ms * ranks.size(), 100ms, 1s));
  }
  if (offsets.empty()) throw_no_logs(output_dir, options);
}

}  // namespace shardrun::launcher
