#include "launcher/api/status_screen.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <span>

#include <fmt/ranges.h>

#include "launcher/core/faults.h"
#include "launcher/output/status_text.h"
#include "proto/names.h"
#include "runtime/base/text.h"

namespace shardrun::launcher {
namespace {

using protocol::JobStatus;
using protocol::WorkerStatus;
using Lines = std::vector<std::string>;
using Bars = std::array<const char*, 8>;

constexpr Bars kBlocks = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
constexpr Bars kAsciiBars = {"_", ".", ",", "-", "=", "+", "*", "#"};
constexpr std::size_t kMaxFaults = 2;
constexpr std::size_t kMaxHostWidth = 24;

double finite_mean(std::span<const double> values) {
  double sum = 0;
  int count = 0;
  for (const double value : values) {
    if (!std::isfinite(value)) continue;
    sum += value;
    ++count;
  }
  return count > 0 ? sum / count : NAN;
}

/// One line of at most `columns` characters, with nothing in it that a terminal would act on.
std::string fitted(std::string_view text, std::size_t columns) {
  std::string line = protocol::printable(text.substr(0, text.find('\n')));
  std::ranges::replace(line, '\t', ' ');
  for (std::size_t at = 0; at < line.size(); ++at) {
    const bool continues = (line[at] & 0xc0) == 0x80;
    if (!continues && columns-- == 0) line.resize(at);
  }
  return line;
}

/// "9.85k tokens/s, 41% MFU, 0:42 left"; empty unless the job is running.
std::string speed(const JobStatus& status, const RecentSteps& steps) {
  if (status.state != protocol::JobState::kRunning) return "";
  return fmt::to_string(fmt::join(recent_figures(steps, status.total_steps), ", "));
}

std::string loss_line(const RecentSteps& steps, const Screen& screen) {
  std::vector<double> losses;
  losses.reserve(steps.size());
  for (const protocol::StepMetrics& step : steps) losses.push_back(step.loss);
  const std::string before = fmt::format("loss {:.4g} ", losses.front());
  const std::string after =
      fmt::format(" {:.4g} (steps {}-{})", losses.back(), steps.front().step, steps.back().step);
  const std::size_t width = screen.columns - std::min(screen.columns, before.size() + after.size());
  return before + sparkline(losses, width, screen.unicode) + after;
}

/// "1000 backward, 24 forward".
std::string phase_counts(const JobStatus& status) {
  std::map<std::string_view, int> counts;
  for (const WorkerStatus& worker : status.workers)
    ++counts[worker.alive ? protocol::name(worker.position.phase) : "exited"];
  Lines parts;
  for (const auto& [phase, count] : counts) parts.push_back(fmt::format("{} {}", count, phase));
  return fmt::format("{}", fmt::join(parts, ", "));
}

/// Ranks of one host, next to each other, that share a row.
using Group = std::span<const WorkerStatus>;

class RankTable {
 public:
  explicit RankTable(const JobStatus& status) : status_(status) {
    for (const WorkerStatus& worker : status.workers)
      host_width_ = std::clamp(worker.host.size(), host_width_, kMaxHostWidth);
  }

  Lines within(std::size_t rows) {
    const Group all(status_.workers);
    if (all.size() < rows) {
      Lines lines = {header()};
      for (const WorkerStatus& worker : all) lines.push_back(row({&worker, 1}));
      return lines;
    }
    rank_width_ = 2 * std::to_string(all.back().rank).size() + 1;
    Lines lines = {fmt::format("{} ranks: {}", all.size(), phase_counts(status_)), header()};
    const std::vector<Group> hosts = by_host();
    const std::size_t room = rows - std::min(rows, lines.size());
    append(notable(), room - std::min(hosts.size(), room / 2), "ranks like these", lines);
    append(hosts, rows - std::min(rows, lines.size()), "hosts", lines);
    return lines;
  }

 private:
  std::vector<Group> notable() const {
    std::vector<Group> groups;
    for (const WorkerStatus& worker : status_.workers) {
      if (worker.alive && !remark_on(worker, status_).empty()) groups.emplace_back(&worker, 1);
    }
    return groups;
  }

  std::vector<Group> by_host() const {
    std::vector<Group> groups;
    for (auto first = status_.workers.begin(); first != status_.workers.end();) {
      const auto is_elsewhere = [&](const WorkerStatus& other) { return other.host != first->host; };
      const auto end = std::find_if(first, status_.workers.end(), is_elsewhere);
      groups.emplace_back(first, end);
      first = end;
    }
    return groups;
  }

  void append(const std::vector<Group>& groups, std::size_t room, std::string_view what, Lines& lines) const {
    if (room == 0) return;
    const std::size_t shown = groups.size() <= room ? groups.size() : room - 1;
    for (const Group group : std::span(groups).first(shown)) lines.push_back(row(group));
    if (shown < groups.size())
      lines.push_back(fmt::format("... and {} more {}", groups.size() - shown, what));
  }

  std::string header() const { return cells("rank", "host", "pid", "phase", "step", "memory"); }

  /// Several ranks show the position of the one that is furthest behind, and the most memory of any.
  std::string row(Group group) const {
    const auto place = [](const WorkerStatus& worker) {
      return std::pair(worker.position.step, worker.position.phase);
    };
    const WorkerStatus& last = *std::ranges::min_element(group, {}, place);
    const std::int64_t bytes = std::ranges::max_element(group, {}, &WorkerStatus::memory_bytes)->memory_bytes;
    const bool alone = group.size() == 1;
    const std::string ranks =
        alone ? std::to_string(last.rank) : fmt::format("{}-{}", group.front().rank, group.back().rank);
    return cells(ranks, fitted(last.host, host_width_), alone ? std::to_string(last.pid) : "",
                 protocol::name(last.position.phase), std::to_string(last.position.step),
                 bytes > 0 ? format_bytes(bytes) : "") +
           (alone ? remark_on(last, status_) : "");
  }

  std::string cells(std::string_view rank, std::string_view host, std::string_view pid,
                    std::string_view phase, std::string_view step, std::string_view memory) const {
    return fmt::format("{:>{}}  {:<{}}  {:>7}  {:<10} {:>7}  {:>7}", rank,
                       std::max<std::size_t>(rank_width_, 4), host, host_width_, pid, phase, step, memory);
  }

  const JobStatus& status_;
  std::size_t rank_width_ = 4;
  std::size_t host_width_ = 4;
};

}  // namespace

std::string sparkline(const std::vector<double>& values, std::size_t width, bool unicode) {
  width = std::min(width, values.size());
  std::vector<double> means;
  double low = INFINITY;
  double high = -INFINITY;
  for (std::size_t bar = 0; bar < width; ++bar) {
    const std::size_t start = bar * values.size() / width;
    means.push_back(finite_mean(std::span(values).subspan(start, (bar + 1) * values.size() / width - start)));
    if (!std::isfinite(means.back())) continue;
    low = std::min(low, means.back());
    high = std::max(high, means.back());
  }
  const Bars& bars = unicode ? kBlocks : kAsciiBars;
  std::string line;
  for (const double mean : means) {
    const double height = high > low ? (mean - low) / (high - low) : 0.5;
    line +=
        std::isfinite(mean) && std::isfinite(height) ? bars.at(std::lround(height * (bars.size() - 1))) : "!";
  }
  return line;
}

Lines status_screen(const JobStatus& status, const RecentSteps& steps, const Screen& screen) {
  Lines lines = {summary_line(status)};
  if (!steps.empty()) lines.push_back(loss_line(steps, screen));
  const std::string pace = speed(status, steps);
  lines.push_back(fmt::format("{}{}coordinator {}", pace, pace.empty() ? "" : "; ", status.address));
  for (const protocol::Fault& fault :
       std::span(status.faults).last(std::min(status.faults.size(), kMaxFaults)))
    lines.push_back("fault: " + describe(fault));
  if (!status.workers.empty()) {
    lines.emplace_back();
    const Lines table = RankTable(status).within(screen.rows - std::min(screen.rows, lines.size()));
    lines.insert(lines.end(), table.begin(), table.end());
  }
  lines.resize(std::min(lines.size(), screen.rows));
  for (std::string& line : lines) line = fitted(line, screen.columns);
  return lines;
}

std::string status_line(const JobStatus& status, const RecentSteps& steps) {
  std::string line = summary_line(status);
  if (const std::string pace = speed(status, steps); !pace.empty()) line += "; " + pace;
  if (!status.waiting_for.empty()) line += "; waiting for " + describe_ranks(status.waiting_for);
  if (status.straggler) line += fmt::format("; rank {} is a straggler", status.straggler->rank);
  return line;
}

}  // namespace shardrun::launcher
