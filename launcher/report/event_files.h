#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "proto/worker_types.h"
#include "runtime/base/files.h"

namespace shardrun::launcher {

/// A run's TensorBoard events, in which each tag has each step once.
class EventFiles {
 public:
  /// Touches nothing yet.
  explicit EventFiles(std::filesystem::path folder) : folder_(std::move(folder)) {}

  const std::filesystem::path& folder() const { return folder_; }

  /// Drops the events after `finished_steps`, or all if that is 0, and starts a file. A TensorBoard that has
  /// read those events already is told there to forget them.
  void begin(std::int64_t finished_steps);

  /// Leaves out a tag that the step has already, and a step before the newest.
  void write(std::int64_t step, const protocol::Results& scalars);
  void sync() const;

 private:
  /// Truncates the file after `last_step`, and returns whether any scalars are left in it.
  bool cut(const std::filesystem::path& path, std::int64_t last_step);
  /// Remembers the tag, and returns whether it is new at that step.
  bool note(std::int64_t step, const std::string& tag);
  void append(const std::string& event);

  std::filesystem::path folder_;
  std::optional<File> file_;
  std::int64_t bytes_ = 0;
  std::int64_t last_step_ = 0;
  std::set<std::string> tags_at_last_step_;
};

}  // namespace shardrun::launcher
