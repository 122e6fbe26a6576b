#include "launcher/output/records.h"

#include <cmath>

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

template <typename T>
std::optional<T> optional_at(const Json& json, const char* key) {
  return json.at(key).is_null() ? std::nullopt : std::optional(json.at(key).get<T>());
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

protocol::Position parse_position(const Json& json) {
  return {.phase = protocol::named<protocol::Phase>(json.at("phase").get<std::string>()).value(),
          .step = json.at("step").get<std::int64_t>()};
}

protocol::Fault parse_fault(const Json& json) {
  return {.kind = protocol::named<protocol::FaultKind>(json.at("kind").get<std::string>()).value(),
          .rank = optional_at<int>(json, "rank"),
          .host = optional_at<std::string>(json, "host").value_or(""),
          .position = parse_position(json),
          .cause = json.at("cause").get<std::string>(),
          .log_tail = json.at("log_tail").get<std::string>(),
          .suspects = json.at("suspects").get<std::vector<int>>(),
          .consequences = json.at("consequences").get<std::vector<int>>(),
          .generation = json.at("generation").get<int>()};
}

protocol::WorkerStatus parse_worker(const Json& json) {
  return {.rank = json.at("rank").get<int>(),
          .host = json.at("host").get<std::string>(),
          .pid = json.at("pid").get<int>(),
          .position = parse_position(json),
          .alive = json.at("alive").get<bool>(),
          .silent_seconds = json.at("silent_seconds").get<double>(),
          .memory_bytes = json.value("memory_bytes", std::int64_t{0})};
}

protocol::JobStatus status_from(const Json& json) {
  protocol::JobStatus status{
      .state = protocol::named<protocol::JobState>(json.at("state").get<std::string>()).value(),
      .step = json.at("step").get<std::int64_t>(),
      .total_steps = json.at("total_steps").get<std::int64_t>(),
      .restarts = json.at("restarts").get<int>(),
      .skipped_steps = json.at("skipped_steps").get<std::int64_t>(),
      .loss = optional_at<double>(json, "loss"),
      .checkpoint_step = optional_at<std::int64_t>(json, "checkpoint_step"),
      .stopping = json.at("stopping").get<bool>(),
      .waiting_for = json.at("waiting_for").get<std::vector<int>>(),
      .output_dir = json.at("output_dir").get<std::string>(),
      .address = json.at("address").get<std::string>(),
      .pid = json.at("coordinator_pid").get<int>(),
      .checkpoint_path = json.value("checkpoint_path", ""),
      .cannot_save = json.value("cannot_save", "")};
  for (const Json& worker : json.at("workers")) status.workers.push_back(parse_worker(worker));
  for (const Json& fault : json.at("faults")) status.faults.push_back(parse_fault(fault));
  if (const Json& straggler = json.at("straggler"); !straggler.is_null()) {
    status.straggler = {.rank = straggler.at("rank").get<int>(),
                        .slowdown = straggler.at("slowdown").get<double>()};
  }
  return status;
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
    return status_from(Json::parse(json));
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

}  // namespace shardrun::launcher
