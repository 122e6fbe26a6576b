#include "launcher/output/records.h"

#include <cmath>

#include <boost/pfr/core_name.hpp>
#include <nlohmann/json.hpp>

#include "launcher/output/metrics.h"
#include "proto/names.h"

namespace shardrun::launcher {
namespace {

using Json = nlohmann::ordered_json;
using protocol::name;

std::string dump(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

template <typename T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json json_of(const MetricValue& value) {
  return std::visit([](auto any) { return Json(any); }, value);
}

void add_results(const protocol::Results& results, Json& json) {
  for (const auto& [key, value] : results) json[key] = json_of(typed(key, value));
}

Json fault_json(const protocol::Fault& fault) {
  return {{"rank", or_null(fault.rank)},    {"host", fault.host.empty() ? Json() : Json(fault.host)},
          {"step", fault.position.step},    {"phase", name(fault.position.phase)},
          {"kind", name(fault.kind)},       {"cause", fault.cause},
          {"suspects", fault.suspects},     {"consequences", fault.consequences},
          {"generation", fault.generation}, {"log_tail", fault.log_tail}};
}

Json worker_json(const protocol::WorkerStatus& worker) {
  return {{"rank", worker.rank},
          {"host", worker.host},
          {"pid", worker.pid},
          {"phase", name(worker.position.phase)},
          {"step", worker.position.step},
          {"alive", worker.alive},
          {"silent_seconds", std::round(worker.silent_seconds * 100) / 100},
          {"memory_bytes", worker.memory_bytes}};
}

/// Fills a part of a status from the keys that are named as its members. A member whose key is null, or is
/// missing as in the file of an earlier release, keeps its default.
template <typename T>
void read(const Json& json, T& value) {
  if (json.is_null()) return;
  if constexpr (std::is_enum_v<T>) {
    value = protocol::named<T>(json.get<std::string>()).value();
  } else if constexpr (requires { value.has_value(); }) {
    read(json, value.emplace());
  } else if constexpr (requires { value.emplace_back(); }) {
    for (const Json& item : json) read(item, value.emplace_back());
  } else if constexpr (std::is_aggregate_v<T>) {
    boost::pfr::for_each_field_with_name(value, [&](std::string_view key, auto& member) {
      // A position's phase and step stand among the keys of the worker or the fault.
      read(key == "position" ? json : json.value(key, Json()), member);
    });
  } else {
    json.get_to(value);
  }
}

}  // namespace

std::string to_json(const protocol::StepMetrics& metrics) {
  Json json;
  for (const auto& [key, value] : line_of(metrics)) json.emplace(key, json_of(value));
  return dump(json);
}

std::string to_json(const protocol::Evaluation& evaluation) {
  Json json = {{"step", evaluation.step}};
  add_results(evaluation.results, json);
  return dump(json);
}

std::string to_json(const protocol::JobStatus& status) {
  const bool failed = status.state == protocol::JobState::kFailed && !status.faults.empty();
  Json json = {{"state", name(status.state)},
               {"step", status.step},
               {"total_steps", status.total_steps},
               {"restarts", status.restarts},
               {"skipped_steps", status.skipped_steps},
               {"loss", or_null(status.loss)},
               {"checkpoint_step", or_null(status.checkpoint_step)},
               {"stopping", status.stopping},
               {"workers", Json::array()},
               {"waiting_for", status.waiting_for},
               {"straggler", nullptr},
               {"failure", failed ? fault_json(status.faults.back()) : Json()},
               {"faults", Json::array()},
               {"output_dir", status.output_dir},
               {"address", status.address},
               {"coordinator_pid", status.pid},
               {"checkpoint_path", status.checkpoint_path},
               {"cannot_save", status.cannot_save}};
  for (const protocol::WorkerStatus& worker : status.workers) json["workers"].push_back(worker_json(worker));
  for (const protocol::Fault& fault : status.faults) json["faults"].push_back(fault_json(fault));
  if (status.straggler)
    json["straggler"] = {{"rank", status.straggler->rank}, {"slowdown", status.straggler->slowdown}};
  return dump(json);
}

std::string failure_json(const protocol::JobStatus& status) {
  Json json = fault_json(status.faults.back());
  json["restarts"] = status.restarts;
  return dump(json, 2) + '\n';
}

std::string results_json(const protocol::Results& results, const std::string& earlier) {
  Json json = Json::parse(earlier, nullptr, false);
  if (!json.is_object()) json = Json::object();
  add_results(results, json);
  return dump(json, 2) + '\n';
}

std::optional<protocol::JobStatus> parse_status(const std::string& json) {
  try {
    const Json keys = Json::parse(json);
    protocol::JobStatus status{.pid = keys.at("coordinator_pid").get<int>()};
    read(keys, status);
    return status;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

}  // namespace shardrun::launcher
