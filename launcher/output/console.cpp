#include "launcher/output/console.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <utility>
#include <vector>

#include <fmt/ranges.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "launcher/system/this_host.h"
#include "runtime/base/text.h"

namespace shardrun::launcher {
namespace {

constexpr Seconds kRedrawInterval{0.1};
/// Without a terminal: the longest silence, and the least number of lines in a run.
constexpr Seconds kLineInterval{30};
constexpr std::int64_t kLinesPerRun = 10;
/// Tasks that are over sooner get no line, and none covers the training bar sooner after a step.
constexpr Seconds kTaskDelay{3};
constexpr std::string_view kClearLine = "\r\033[K";

std::string amounts(const protocol::Task& task) {
  if (task.total <= 0) return format_count(task.done);
  return fmt::format("{}% ({}/{})", static_cast<int>(100.0 * task.done / task.total), format_count(task.done),
                     format_count(task.total));
}

}  // namespace

void print_now(std::FILE* stream, std::string_view text) {
  if (text.empty()) return;
  std::fwrite(text.data(), 1, text.size(), stream);
  std::fflush(stream);
}

bool can_redraw() { return ::isatty(STDOUT_FILENO) == 1 && own_variable("TERM") != "dumb"; }

int terminal_columns() {
  winsize size{};
  return ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string format_duration(Seconds duration) {
  const std::int64_t seconds = std::llround(duration.count());
  if (seconds < 3600) return fmt::format("{}:{:02}", seconds / 60, seconds % 60);
  return fmt::format("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
}

std::string format_results(const protocol::Results& results) {
  std::vector<std::string> parts;
  for (const auto& [key, value] : results) {
    if (key.ends_with("_runtime") || key.ends_with("_per_second")) continue;
    const bool whole = value == std::floor(value);
    parts.push_back(whole ? fmt::format("{} {:.0f}", key, value) : fmt::format("{} {:.5g}", key, value));
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

Console::Options Console::standard_output(double logging_steps) {
  Options options{.logging_steps = logging_steps};
  options.write = [](std::string_view text) { print_now(stdout, text); };
  if (can_redraw()) options.columns = terminal_columns;
  return options;
}

Console::Options Console::standard_error() {
  return {.write = [](std::string_view text) { print_now(stderr, fmt::format("shardrun: {}", text)); }};
}

void Console::say(const std::string& line) {
  options_.write(fmt::format("{}{}\n", drawn_.empty() ? "" : kClearLine, line));
  drawn_.clear();
  if (!training_bar_.empty()) draw(training_bar_);
}

void Console::show(const protocol::Task& task, Seconds now) {
  if (stepped_at_ && now - *stepped_at_ < kTaskDelay) return;
  const bool over = task.total > 0 && task.done >= task.total;
  if (options_.columns) {
    const double share = task.total > 0 ? static_cast<double>(task.done) / task.total : 0;
    draw(over ? training_bar_ : bar(task.what, share, amounts(task)));
  } else if (std::exchange(task_, task.what) != task.what) {
    task_line_due_ = std::max(task_line_due_, now + kTaskDelay);
  } else if (now >= task_line_due_ && !over) {
    task_line_due_ = now + kLineInterval;
    say(fmt::format("{}: {}", task.what, amounts(task)));
  }
}

void Console::show(const protocol::TrainingBegan& began, Seconds now) {
  first_step_ = began.finished_steps + 1;
  total_steps_ = began.total_steps;
  steps_per_print_ = began.steps_per_print;
  window_ = {};
  shown_at_ = now;
}

void Console::show(const protocol::StepMetrics& metrics, Seconds now) {
  stepped_at_ = now;
  task_.clear();
  skipped_steps_ += metrics.skipped ? 1 : 0;
  if (std::isfinite(metrics.loss))
    window_ = {.loss = window_.loss + metrics.loss, .losses = window_.losses + 1};
  // The first step pays for warming up, so the averages start again at the second.
  if (metrics.step <= first_step_ + 1) recent_.clear();
  recent_.push_back(metrics);
  if (recent_.size() > kAveragedSteps) recent_.pop_front();
  if (!line_is_due(metrics.step, now)) return;

  std::string count = fmt::format("step {}", metrics.step);
  if (total_steps_ > 0) count += fmt::format("/{}", total_steps_);
  if (options_.columns) {
    training_bar_ = bar(count, static_cast<double>(metrics.step) / std::max(total_steps_, metrics.step),
                        figures(metrics));
    draw(training_bar_);
  } else {
    say(fmt::format("{}  {}", count, figures(metrics)));
  }
  window_ = {};
  shown_at_ = now;
}

void Console::show(const protocol::Evaluation& evaluation, Seconds) {
  say(fmt::format("evaluation at step {}: {}", evaluation.step, format_results(evaluation.results)));
}

void Console::show(const protocol::CheckpointSaved& saved, Seconds now) {
  if (options_.columns || (checkpoint_shown_at_ && now - *checkpoint_shown_at_ < kLineInterval)) return;
  checkpoint_shown_at_ = now;
  say(fmt::format("saved checkpoint-{}", saved.step));
}

void Console::close() {
  draw(training_bar_);
  if (!drawn_.empty()) options_.write("\n");
  drawn_.clear();
  training_bar_.clear();
}

bool Console::line_is_due(std::int64_t step, Seconds now) const {
  // A program, whose length is unknown, has a console of its own, and gets only the lines that it asks for.
  if (total_steps_ == 0) return steps_per_print_ > 0 && step % steps_per_print_ == 0;
  if (step == first_step_ || step == total_steps_) return true;
  if (options_.columns) return now - shown_at_ >= kRedrawInterval;
  const double asked = options_.logging_steps;
  const auto logged = static_cast<std::int64_t>(asked < 1 ? std::ceil(asked * total_steps_) : asked);
  const std::int64_t share = std::max<std::int64_t>(1, (total_steps_ + kLinesPerRun - 1) / kLinesPerRun);
  const bool logged_is_rare = logged <= 0 || logged > 2 * share;
  return (logged > 0 && step % logged == 0) || (logged_is_rare && step % share == 0) ||
         now - shown_at_ >= kLineInterval;
}

std::string Console::figures(const protocol::StepMetrics& metrics) const {
  std::string text =
      fmt::format("loss {:.4f}", window_.losses > 0 ? window_.loss / window_.losses : metrics.loss);
  for (const std::string& figure : recent_figures(recent_, total_steps_)) text += "  " + figure;
  if (skipped_steps_ > 0) text += fmt::format("  {} skipped", skipped_steps_);
  return text;
}

std::string Console::bar(const std::string& before, double share, const std::string& after) const {
  const auto room = options_.columns() - std::ssize(before) - std::ssize(after) - 5;
  const auto width = std::min<std::int64_t>(room, 30);
  if (width < 5) return fmt::format("{} {}", before, after);
  const auto filled = static_cast<std::int64_t>(std::clamp(share, 0.0, 1.0) * width);
  return fmt::format("{} [{}{}] {}", before, std::string(filled, '#'), std::string(width - filled, '.'),
                     after);
}

void Console::draw(std::string text) {
  if (text == drawn_) return;
  // A line that wraps cannot be cleared.
  options_.write(fmt::format("{}{:.{}}", kClearLine, text, std::max(1, options_.columns() - 1)));
  drawn_ = std::move(text);
}

}  // namespace shardrun::launcher
