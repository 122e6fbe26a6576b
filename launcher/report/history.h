#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "launcher/output/own_files.h"
#include "launcher/report/chart.h"
#include "proto/worker_types.h"

namespace shardrun::launcher {

/// An entry of a run's timeline.
struct Milestone {
  enum class Kind { kStart, kSave, kFault, kRestart, kEnd };

  Kind kind = Kind::kStart;
  std::int64_t step = 0;
  std::string text;
  std::int64_t unix_seconds = 0;
};

std::string_view name(Milestone::Kind kind);

/// A line of ControlFiles::timeline or ControlFiles::memory, without the newline.
std::string timeline_line(const Milestone& milestone);
std::string memory_line(std::int64_t step, std::int64_t bytes);

/// What an output folder says of its run, over all launches.
struct History {
  Series loss;
  /// By name, the other metrics that have a chart.
  std::map<std::string_view, Series> metrics;
  /// The resident memory of the rank that had the most.
  Series memory_bytes;
  std::map<std::string, Series> evaluations;
  /// Sums over the steps.
  double seconds = 0;
  double tokens = 0;
  std::vector<Milestone> timeline;
  protocol::Results results;
  std::string memory_plan;
};

/// Missing files and damaged lines leave gaps.
History read_history(const std::filesystem::path& output_dir);

}  // namespace shardrun::launcher
