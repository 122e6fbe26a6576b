#pragma once

#include <cstdint>
#include <cstdio>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "launcher/core/events.h"
#include "launcher/output/metrics.h"
#include "proto/worker_types.h"

namespace shardrun::launcher {

/// Writes and flushes. A stream that nobody reads any more is no error.
void print_now(std::FILE* stream, std::string_view text);

/// Whether standard output is a terminal that can move its cursor.
bool can_redraw();
/// The width of that terminal, or 80.
int terminal_columns();

/// "1:02:03", "2:03".
std::string format_duration(Seconds duration);

/// "eval_loss 1.234, eval_accuracy 0.9".
std::string format_results(const protocol::Results& results);

/// A job's running commentary: lines that stay, and on a terminal one bar below them.
class Console {
 public:
  struct Options {
    std::function<void(std::string_view text)> write;
    /// The terminal's width; unset if the output is not a terminal.
    std::function<int()> columns;
    /// Without a terminal, a line at least this often. Below 1: a fraction of all steps.
    double logging_steps = 500;
  };

  /// For this process's standard output.
  static Options standard_output(double logging_steps);
  /// Lines alone, beside a program that has the standard output to itself.
  static Options standard_error();

  explicit Console(Options options) : options_(std::move(options)) {}

  void say(const std::string& line);
  void show(const protocol::Task& task, Seconds now);
  void show(const protocol::TrainingBegan& began, Seconds now);
  void show(const protocol::StepMetrics& metrics, Seconds now);
  void show(const protocol::Evaluation& evaluation, Seconds now);
  void show(const protocol::CheckpointSaved& saved, Seconds now);
  /// Leaves the cursor on a line of its own.
  void close();

 private:
  /// The steps since the last line or redraw.
  struct Window {
    double loss = 0;
    std::int64_t losses = 0;
  };

  bool line_is_due(std::int64_t step, Seconds now) const;
  std::string figures(const protocol::StepMetrics& metrics) const;
  std::string bar(const std::string& before, double share, const std::string& after) const;
  void draw(std::string text);

  Options options_;
  /// What the terminal's last line shows, and the training bar that a task's bar may be covering.
  std::string drawn_;
  std::string training_bar_;

  std::string task_;
  Seconds task_line_due_{0};

  std::int64_t first_step_ = 1;
  std::int64_t total_steps_ = 0;
  std::int64_t steps_per_print_ = 0;
  std::int64_t skipped_steps_ = 0;
  Window window_;
  RecentSteps recent_;
  std::optional<Seconds> stepped_at_;
  Seconds shown_at_{0};
  std::optional<Seconds> checkpoint_shown_at_;
};

}  // namespace shardrun::launcher
