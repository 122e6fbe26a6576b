#include "launcher/report/report_html.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <ctime>
#include <span>

#include <fmt/format.h>

#include "launcher/output/console.h"
#include "launcher/output/metrics.h"
#include "proto/names.h"
#include "runtime/base/text.h"

namespace shardrun::launcher {
namespace {

using Kind = Milestone::Kind;

constexpr int kWide = 1040;
constexpr int kNarrow = 500;
constexpr std::size_t kMaxRows = 300;

constexpr std::string_view kStyle = R"(
:root { color-scheme: light dark; --ink: #1c2430; --faint: #606b7a; --rule: #e1e5eb; --paper: #f6f7f9; --card: #fff;
        --line: #2563c9; --other: #c26a00; --save: #1d8a57; --fault: #cf3030; }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e3e7ee; --faint: #98a2b3; --rule: #303845; --paper: #12161c; --card: #1b2029;
          --line: #6ea8ff; --other: #f0a848; --save: #4cc38a; --fault: #ff6b6b; }
}
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper);
       max-width: 1074px; margin: 0 auto; padding: 24px 16px; }
h1 { font-size: 24px; margin: 0; overflow-wrap: anywhere; }
h2 { font-size: 15px; margin: 0 0 8px; overflow-wrap: anywhere; }
p { color: var(--faint); margin: 4px 0 16px; overflow-wrap: anywhere; }
small, dt, th { color: var(--faint); font-size: 13px; font-weight: normal; }
main { display: grid; grid-template-columns: 1fr 1fr; gap: 12px; }
section { background: var(--card); border: 1px solid var(--rule); border-radius: 8px; padding: 12px 16px; min-width: 0; }
.wide { grid-column: 1 / -1; }
@media (max-width: 700px) { section { grid-column: 1 / -1; } }
dl { display: flex; flex-wrap: wrap; gap: 8px 36px; margin: 0; }
dt { overflow-wrap: anywhere; }
dd { margin: 0; font-size: 19px; }
.summary dl { display: grid; grid-template-columns: max-content 1fr; gap: 6px 20px; align-items: baseline; }
.summary dd { font-size: 17px; overflow-wrap: anywhere; }
table { border-collapse: collapse; width: 100%; margin-top: 8px; font-size: 14px; }
th, td { text-align: left; vertical-align: top; padding: 4px 16px 4px 0; border-top: 1px solid var(--rule); white-space: nowrap; }
td:last-child { white-space: pre-wrap; overflow-wrap: anywhere; width: 100%; }
pre { margin: 0; overflow-x: auto; font-size: 13px; }
svg { display: block; width: 100%; }
svg text { fill: var(--faint); font-size: 12px; }
.grid { stroke: var(--rule); }
.line { fill: none; stroke: var(--line); stroke-width: 1.6; stroke-linejoin: round; pointer-events: none; }
.band { fill: var(--line); opacity: .2; pointer-events: none; }
.tip { stroke: transparent; stroke-width: 8; }
.tip:hover { stroke: var(--rule); }
circle { fill: currentColor; }
.mark { stroke: currentColor; stroke-width: 3; }
.lines .mark { stroke-width: 1; stroke-dasharray: 4 3; }
.point, .start, .running { color: var(--line); }
.other, .restart, .stopped, .recovering { color: var(--other); }
.save, .succeeded { color: var(--save); }
.fault, .failed { color: var(--fault); }
)";

std::string utc(std::time_t time) {
  std::tm parts{};
  std::array<char, 64> text{};
  if (::gmtime_r(&time, &parts) != nullptr) std::strftime(text.data(), text.size(), "%F %T", &parts);
  return text.data();
}

/// `title` and `remark` are text, and `content` is HTML.
std::string section(int width, std::string_view title, std::string_view remark, std::string_view content) {
  return fmt::format("<section{}><h2>{} <small>{}</small></h2>{}</section>\n",
                     width == kWide ? " class=\"wide\"" : "", escaped(title), escaped(remark), content);
}

std::string figure(std::string_view label, std::string_view value) {
  return fmt::format("<div><dt>{}</dt><dd>{}</dd></div>", escaped(label), escaped(value));
}

/// A result of an evaluation, in a newcomer's words.
struct Measure {
  std::string_view key;
  std::string_view label;
  std::string_view meaning;
};

/// Unless the user has named one, the first that a run has is its main result.
constexpr auto kMeasures = std::to_array<Measure>({
    {"eval_rougeL", "ROUGE-L", "Higher is better, and 100 would be perfect."},
    {"eval_bleu", "BLEU", "Higher is better, and 100 would be perfect."},
    {"perplexity", "Perplexity", "Lower is better, and 1 would be perfect."},
    {"eval_accuracy", "Accuracy", "It is the share of right answers."},
    {"eval_pearson", "Pearson correlation", "1 would be perfect, and guessing gives 0."},
    {"eval_mse", "Mean squared error", "Lower is better."},
    {"eval_loss", "Evaluation loss", "Lower is better."},
    {"eval_f1", "F1 score", "Higher is better, and 1 would be perfect."},
    {"eval_matthews_correlation", "Matthews correlation", "1 would be perfect, and guessing gives 0."},
});

/// The final model's value, or else that of the latest evaluation.
std::optional<double> latest(std::string_view key, const History& history) {
  const std::string name(key);
  if (history.results.contains(name)) return history.results.at(name);
  if (history.evaluations.contains(name)) return history.evaluations.at(name).back().value;
  return std::nullopt;
}

std::string main_result(const History& history, const std::string& main_metric) {
  std::string html;
  const bool named = std::ranges::count(kMeasures, main_metric, &Measure::key) > 0;
  for (const auto& [key, label, meaning] : kMeasures) {
    const std::optional<double> value = latest(key, history);
    if (!value || (named && key != main_metric)) continue;
    const std::optional<double> samples = latest("eval_samples", history);
    html = fmt::format("<strong>{} {}</strong> on {} validation samples. {} ", label,
                       key == "eval_accuracy" ? fmt::format("{:.1f}%", 100 * *value) : short_number(*value),
                       samples ? short_number(*samples) : "the", meaning);
    break;
  }
  if (history.loss.empty()) return html.empty() ? "No step has finished." : html;
  const auto [first, last] = std::pair(history.loss.front(), history.loss.back());
  if (!html.empty()) {
    return html + fmt::format("The training loss went from {} to {}.", short_number(first.value),
                              short_number(last.value));
  }
  return fmt::format(
      "<strong>Training loss {}</strong> at step {:.0f}, from {} at step {:.0f}. Lower is better.",
      short_number(last.value), last.step, short_number(first.value), first.step);
}

/// What was trained, on what, and how well it went.
std::string opening(const protocol::JobStatus& status, const History& history,
                    const protocol::RunSummary& run) {
  std::string model = run.model.empty() ? "The program's own model" : run.model;
  if (run.parameters > 0) model += fmt::format(", with {} parameters", format_count(run.parameters));
  std::string data = run.data.empty() ? "The program's own data" : run.data;
  if (run.samples > 0) data += fmt::format(", with {} samples", format_count(run.samples));
  if (!run.task.empty()) data += ", for " + run.task;
  if (run.global_batch > 0) data += fmt::format(". Each step learns from {} samples", run.global_batch);
  return fmt::format(
      "<section class=\"wide summary\"><dl><dt>Model<dd>{}.<dt>Data<dd>{}.<dt>{}<dd>{}</dl></section>\n",
      escaped(model), escaped(data),
      status.state == protocol::JobState::kSucceeded ? "Result" : "Result so far",
      main_result(history, run.main_metric));
}

std::string overview(const protocol::JobStatus& status, const History& history,
                     const protocol::RunSummary& run) {
  const std::string total = status.total_steps > 0 ? fmt::format(" of {}", status.total_steps) : "";
  std::string figures = figure("Steps", std::to_string(status.step) + total);
  if (history.seconds > 0) figures += figure("Time in steps", format_duration(Seconds(history.seconds)));
  if (history.seconds > 0 && history.tokens > 0) {
    figures += figure("Tokens", short_number(history.tokens));
    figures += figure("Tokens a second", short_number(history.tokens / history.seconds));
  }
  figures += figure("Workers", std::to_string(status.workers.size()));
  figures += figure("ZeRO stage", std::to_string(run.zero_stage));
  figures += figure("Precision", std::array{"fp32", "bf16", "fp16"}.at(static_cast<int>(run.precision)));
  figures +=
      figure("Faults", std::to_string(std::ranges::count(history.timeline, Kind::kFault, &Milestone::kind)));
  figures += figure("Skipped steps", std::to_string(status.skipped_steps));
  return section(kWide, "The run", "", fmt::format("<dl>{}</dl>", figures));
}

Frame frame_of(const protocol::JobStatus& status, const History& history) {
  Frame frame{.last_step = static_cast<double>(status.step)};
  if (!history.loss.empty()) frame.last_step = std::max(frame.last_step, history.loss.back().step);
  for (const Milestone& entry : history.timeline) {
    frame.marks.push_back(
        {.step = static_cast<double>(entry.step), .style = name(entry.kind), .text = entry.text});
    frame.last_step = std::max(frame.last_step, frame.marks.back().step);
  }
  return frame;
}

/// Whether a figure of an evaluation says how good the model is, and not how large or fast the evaluation
/// was.
bool measures_quality(std::string_view key) {
  const auto ends_it = [&](const char* end) { return key.ends_with(end); };
  return std::ranges::none_of(std::array{"samples", "tokens", "runtime", "per_second", "epoch"}, ends_it);
}

std::string charts(Frame frame, const History& history) {
  const auto evaluated = history.evaluations.find("eval_loss");
  const Series eval_loss = evaluated == history.evaluations.end() ? Series() : evaluated->second;
  frame.width = kWide;
  frame.height = 280;
  std::string html =
      section(kWide, "Loss", eval_loss.empty() ? "by step" : "by step; the orange dots are eval_loss",
              line_chart(frame, history.loss, eval_loss, true));
  frame.width = kNarrow;
  frame.height = 190;
  const auto add = [&](std::string_view title, std::string_view remark, const Series& series,
                       bool may_be_log) {
    if (!series.empty()) html += section(kNarrow, title, remark, line_chart(frame, series, {}, may_be_log));
  };
  for (const MetricStyle& style : metric_styles()) {
    const auto series = history.metrics.find(style.name);
    if (series != history.metrics.end()) add(style.title, style.remark, series->second, style.may_be_log);
  }
  add("Memory", "resident bytes of the largest worker", history.memory_bytes, false);
  for (const auto& [key, series] : history.evaluations) {
    if (key != "eval_loss" && measures_quality(key) && series.size() > 1) add(key, "", series, false);
  }
  return html;
}

/// Saves that follow each other share a row.
std::vector<std::string> timeline_rows(const std::vector<Milestone>& timeline) {
  const auto is_save = [](const Milestone& entry) { return entry.kind == Kind::kSave; };
  std::vector<std::string> rows;
  for (auto first = timeline.begin(); first != timeline.end();) {
    const auto end = is_save(*first) ? std::find_if_not(first, timeline.end(), is_save) : first + 1;
    const Milestone& last = *(end - 1);
    const std::string text = end - first == 1
                                 ? last.text
                                 : fmt::format("{} checkpoints, from step {} on", end - first, first->step);
    rows.push_back(fmt::format("<tr><td>{0}<td>{1}<td class=\"{2}\">{2}<td>{3}</tr>\n",
                               utc(last.unix_seconds), last.step, name(last.kind), escaped(text)));
    first = end;
  }
  return rows;
}

std::string timeline(Frame frame, const History& history) {
  frame.width = kWide;
  frame.height = 112;
  std::string html =
      lane_chart(frame, {name(Kind::kStart), name(Kind::kSave), name(Kind::kFault), name(Kind::kRestart)});
  html += "<table><tr><th>Time (UTC)<th>Step<th>Event<th></tr>\n";
  const std::vector<std::string> rows = timeline_rows(history.timeline);
  for (const std::string& row : std::span(rows).last(std::min(rows.size(), kMaxRows))) html += row;
  return section(kWide, "Timeline",
                 rows.size() > kMaxRows ? fmt::format("the last {} entries", kMaxRows) : "",
                 html + "</table>");
}

std::string results(const History& history) {
  std::string figures;
  for (const auto& [key, value] : history.results) figures += figure(key, short_number(value));
  return figures.empty()
             ? ""
             : section(kWide, "All results", "as in all_results.json", fmt::format("<dl>{}</dl>", figures));
}

std::string memory_plan(const History& history) {
  if (history.memory_plan.empty()) return "";
  return section(kWide, "Predicted memory", "", fmt::format("<pre>{}</pre>", escaped(history.memory_plan)));
}

}  // namespace

std::string report_html(const protocol::JobStatus& status, const History& history,
                        const protocol::RunSummary& summary) {
  const std::filesystem::path folder(status.output_dir);
  const Frame frame = frame_of(status, history);
  return kReportBeginning +
         fmt::format(
             R"(<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{0}: {1}</title>
<style>{2}</style>
<h1>{0}: <span class="{1}">{1}</span></h1>
<p>{3}, as of {4} UTC</p>
<main>
{5}</main>
</html>
)",
             escaped((folder.has_filename() ? folder : folder.parent_path()).filename().string()),
             protocol::name(status.state), kStyle, escaped(status.output_dir), utc(std::time(nullptr)),
             opening(status, history, summary) + charts(frame, history) + results(history) +
                 overview(status, history, summary) + timeline(frame, history) + memory_plan(history));
}

}  // namespace shardrun::launcher
