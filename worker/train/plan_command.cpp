#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>

#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/base/numbers.h"
#include "runtime/base/text.h"
#include "runtime/config/hyperparameters.h"
#include "runtime/config/source.h"
#include "worker/doctor/gpus.h"
#include "worker/train/commands.h"
#include "worker/train/disk_plan.h"
#include "worker/train/memory_plan.h"
#include "worker/train/plan_advice.h"
#include "worker/train/python_process.h"
#include "worker/train/workload.h"

namespace shardrun::worker {
namespace {

using Json = nlohmann::ordered_json;

struct Arguments {
  std::vector<std::string> job;
  std::optional<double> world_size;
  std::optional<double> device_gigabytes;
  std::optional<double> host_gigabytes;
  bool json = false;
};

double positive_number(const std::string& flag, const std::string& text, bool whole) {
  const double value = to_number<double>(text).value_or(0);
  if (!(value > 0 && value <= 1e6) || (whole && value != std::floor(value))) {
    throw InputError("{} is '{}'; give a {}number above 0, up to a million", flag, text,
                     whole ? "whole " : "");
  }
  return value;
}

/// Takes plan's own flags, and leaves the rest to the job.
Arguments parse(const std::vector<std::string>& words) {
  Arguments arguments;
  for (auto word = words.begin(); word != words.end(); ++word) {
    const std::size_t equals = word->find('=');
    std::string flag = word->substr(0, equals);
    if (flag.starts_with("--")) std::replace(flag.begin() + 2, flag.end(), '-', '_');
    const auto number = [&](bool whole) {
      if (equals != std::string::npos) return positive_number(flag, word->substr(equals + 1), whole);
      return positive_number(flag, word + 1 == words.end() ? "" : *++word, whole);
    };
    if (flag == "--world_size") {
      arguments.world_size = number(true);
    } else if (flag == "--device_memory") {
      arguments.device_gigabytes = number(false);
    } else if (flag == "--host_memory") {
      arguments.host_gigabytes = number(false);
    } else if (*word == "--json") {
      arguments.json = true;
    } else {
      arguments.job.push_back(*word);
    }
  }
  return arguments;
}

/// The number of ranks to plan for, and each one's memory.
std::pair<int, Capacity> machine_for(const Arguments& arguments, const config::LaunchConfig& launch) {
  const std::vector<ops::GpuProperties> gpus =
      launch.device == config::DeviceChoice::kCpu ? std::vector<ops::GpuProperties>() : survey_gpus().devices;
  const int here = launch.nproc_per_node > 0 ? launch.nproc_per_node : std::max<int>(std::ssize(gpus), 1);
  const int world_size = static_cast<int>(arguments.world_size.value_or(here));

  std::optional<std::int64_t> gpu_bytes;
  if (!gpus.empty()) gpu_bytes = std::ranges::min(gpus, {}, &ops::GpuProperties::memory_bytes).memory_bytes;
  if (arguments.device_gigabytes) gpu_bytes = std::llround(*arguments.device_gigabytes * 1e9);
  Capacity capacity = capacity_here(std::min(here, world_size), gpu_bytes);
  capacity.on_gpu |= launch.device == config::DeviceChoice::kCuda;
  if (arguments.host_gigabytes) capacity.host_bytes = std::llround(*arguments.host_gigabytes * 1e9);
  return {world_size, capacity};
}

/// A line on standard error every few seconds, and none for a job that is quick to read.
Progress progress_lines() {
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::seconds kInterval{3};
  return
      [due = Clock::now() + kInterval](std::string_view what, std::int64_t done, std::int64_t total) mutable {
        if (Clock::now() < due) return;
        due = Clock::now() + kInterval;
        fmt::print(stderr, "{}: {}\n", what,
                   total > 0 ? fmt::format("{}%", 100 * done / total) : format_count(done));
      };
}

Json json_of(const zero::Bytes& bytes) {
  return {{"device", bytes.device}, {"host", bytes.host}, {"disk", bytes.disk}};
}

Json json_of(const Choice& choice) {
  return {{"zero_stage", choice.zero.stage},
          {"offload_optimizer", name_of(choice.zero.offload_optimizer)},
          {"offload_param", name_of(choice.zero.offload_param)},
          {"state", json_of(choice.state)},
          {"buffers", json_of(choice.buffers)},
          {"activations", json_of(choice.activations)},
          {"process", json_of(choice.process)},
          {"total", json_of(choice.total)},
          {"fits", choice.fits}};
}

void print_json(const Workload& workload, const MemoryPlan& plan, const DiskPlan& disk,
                const Advice& advice) {
  const auto or_null = [](std::optional<std::int64_t> number) { return number ? Json(*number) : Json(); };
  const std::int64_t assumed_length = workload.data.assumed_length;
  Json report{
      {"answer", advice.answer},
      {"with_8_bits", advice.with_8_bits.empty() ? Json() : Json(advice.with_8_bits)},
      {"model_type", workload.description.model_type},
      {"parameters", workload.parameter_numel()},
      {"world_size", plan.world_size},
      {"device", plan.capacity.on_gpu ? "cuda" : "cpu"},
      {"total_steps", workload.total_steps},
      {"notes", workload.job.notes},
      {"capacity",
       {{"device", or_null(plan.capacity.device_bytes)}, {"host", or_null(plan.capacity.host_bytes)}}},
      {"headroom", json_of(headroom(plan.capacity))},
      {"assumed_row_length", assumed_length > 0 ? Json(assumed_length) : Json()},
      {"assumed_activations", plan.guess.empty() ? Json() : Json(plan.guess)},
      {"output",
       {{"checkpoint", disk.checkpoint_bytes},
        {"checkpoints_kept", or_null(disk.checkpoints_kept)},
        {"export", disk.export_bytes},
        {"kept", or_null(disk.kept_bytes)},
        {"peak", or_null(disk.peak_bytes)}}},
      {"job", json_of(plan.choices[plan.of_job])},
      {"fastest", plan.fastest ? json_of(plan.choices[*plan.fastest]) : Json()}};
  for (const config::Setting& setting : workload.job.settings) {
    report["settings"][setting.key] = {{"value", setting.value}, {"source", setting.source}};
  }
  for (const Choice& choice : plan.choices) report["choices"].push_back(json_of(choice));
  fmt::print("{}\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
}

std::string state_types(const config::EngineConfig& engine) {
  const bool quantised = config::optimizer_of(engine.optimizer.kind).method == kernels::Method::kQuantised;
  return fmt::format("masters are fp32, {}, and gradient sums {}",
                     quantised ? "most moments 8-bit" : "moments fp32",
                     engine.zero.bf16_sums ? "bf16 from stage 2 unless offloaded" : "fp32");
}

void print_text(const Workload& workload, const MemoryPlan& plan, const DiskPlan& disk,
                const Advice& advice) {
  const zero::Bytes kept_free = headroom(plan.capacity);
  fmt::print("{}\n", advice.answer);
  if (!advice.with_8_bits.empty()) fmt::print("It needs no offload with {}\n", advice.with_8_bits);
  fmt::print("\nJob:      {}\n", workload.summary());
  if (const data::Data& data = workload.data; data.assumed_length > 0) {
    fmt::print(
        "Assumed:  the job names no data, so its rows are taken to have {} tokens{}. Set task and "
        "max_seq_length to plan for others\n",
        data.assumed_length,
        data.label_names.empty() ? "" : fmt::format(" and {} classes", data.label_names.size()));
  }
  if (!plan.guess.empty()) fmt::print("Assumed:  {}\n", plan.guess);
  fmt::print(
      "Memory:   {}\nHeadroom: a job fits only if it leaves {}% free, which is {}{} of host memory\n"
      "Disk:     {}\n\n",
      needs(plan), kHeadroomPercent,
      kept_free.device > 0 ? format_bytes(kept_free.device) + " on the GPU and " : "",
      format_bytes(kept_free.host), describe(disk));

  fmt::print("{:<34}{:<24}  {}\n", "setting", "value", "source");
  for (const config::Setting& setting : workload.job.settings) {
    fmt::print("{:<33} {:<24}  {}\n", setting.key, setting.value, setting.source);
  }
  fmt::print("\n");
  for (const std::string& note : workload.job.notes) fmt::print("{}\n", note);
  fmt::print("{}; {}\n\n{}\n\nAs it stands, {}\n", ranks_of(plan), state_types(workload.job.engine),
             table(plan), verdict(plan));
}

bool names_data(const config::JobSource& source) {
  const config::Settings settings = config::unpack(source);
  return settings.has("train_file") || settings.has("validation_file") || settings.has("test_file") ||
         settings.has("dataset_name") || settings.has("task_name");
}

}  // namespace

int plan_command(const std::vector<std::string>& words) try {
  Arguments arguments = parse(words);
  config::JobSource source = config::read_job(arguments.job);
  const bool has_data = names_data(source);
  if (!has_data) {
    // The job is resolved as one that trains, with a file that is never opened.
    arguments.job.emplace_back("--train_file=/dev/null");
    source = config::read_job(arguments.job);
  }
  const auto [world_size, capacity] = machine_for(arguments, config::resolve_launch(source));

  std::vector<std::string> notes;
  const Notify notify = [&](const std::string& line) { notes.push_back(line); };
  // The meta device stands for a GPU, which this host may not have.
  Workload workload = load_workload(source, {.facts = {.world_size = world_size},
                                             .device = capacity.on_gpu ? c10::kMeta : c10::kCPU,
                                             .fetch_weights = false,
                                             .read_data = has_data,
                                             .progress = progress_lines(),
                                             .notify = notify});
  if (workload.graph || std::filesystem::is_directory(workload.job.model.name_or_path))
    workload.initial_weights(notify);

  const MemoryPlan plan = plan_memory(workload, world_size, capacity);
  const DiskPlan disk = plan_disk(workload, notify);
  const Advice advice = advise(workload, plan);
  std::ranges::copy(notes, std::back_inserter(workload.job.notes));
  if (!has_data)
    std::erase_if(workload.job.settings, [](const auto& one) { return one.key == "train_file"; });
  (arguments.json ? print_json : print_text)(workload, plan, disk, advice);
  return 0;
} catch (const hosted::NeedsPython&) {
  std::vector<std::string> command{"plan"};
  command.insert(command.end(), words.begin(), words.end());
  PythonProcess(command).become();
}

}  // namespace shardrun::worker
