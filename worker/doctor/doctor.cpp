#include "worker/doctor/doctor.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <stdexcept>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>
#include <sys/utsname.h>
#include <unistd.h>

#include "kernels/cpu/kernels.h"
#include "runtime/base/error.h"
#include "runtime/base/host_cores.h"
#include "runtime/base/host_memory.h"
#include "runtime/base/host_network.h"
#include "runtime/base/text.h"
#include "worker/doctor/gpus.h"
#include "worker/doctor/self_tests.h"

namespace shardrun::worker {
namespace {

using Json = nlohmann::ordered_json;

bool wants_json(const std::vector<std::string>& arguments) {
  for (const std::string& argument : arguments) {
    if (argument != "--json")
      throw InputError("doctor does not take '{}'; its only option is --json", argument);
  }
  return !arguments.empty();
}

/// The value in the first line of the form "name: value".
std::string proc_field(const char* path, std::string_view name) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with(name) && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "";
}

Json network_interfaces() {
  Json interfaces = Json::object();
  for (const HostAddress& one : host_addresses()) {
    Json& interface = interfaces[one.interface];
    if (interface.is_null()) interface = {{"name", one.interface}, {"up", one.up}};
    interface["addresses"].push_back(one.address);
  }
  Json list = Json::array();
  for (const Json& interface : interfaces) list.push_back(interface);
  return list;
}

std::vector<std::string> infiniband_devices() {
  std::vector<std::string> names;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator("/sys/class/infiniband", absent)) {
    names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

/// The environment variables that steer devices, threads and collectives, as NAME=value. People paste this
/// report in public, so it shows nothing that could hold a token.
std::vector<std::string> settings() {
  constexpr std::string_view kPrefixes[] = {"CUDA_VISIBLE_DEVICES=", "GLOO_",       "NCCL_",
                                            "OMP_NUM_THREADS=",      "TORCH_NCCL_", "SHARDRUN_CPU_ISA="};
  std::vector<std::string> found;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view setting = *entry;
    if (std::ranges::any_of(kPrefixes, [&](auto prefix) { return setting.starts_with(prefix); })) {
      found.emplace_back(setting);
    }
  }
  std::ranges::sort(found);
  return found;
}

std::string instruction_set() {
  try {
    return kernels::cpu::kernels().instruction_set;
  } catch (const std::invalid_argument&) {
    return "no";  // The kernels' self-test says why.
  }
}

const char* name_of(Verdict verdict) {
  if (verdict == Verdict::kSkipped) return "skipped";
  return verdict == Verdict::kPassed ? "passed" : "failed";
}

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

/// The report as --json gives it, less the self-tests. What cannot be found out is left empty.
Json survey(const Gpus& gpus) {
  utsname names{};
  ::uname(&names);
  Json report = {{"versions",
                  {{"shardrun", SHARDRUN_VERSION},
                   {"libtorch", SHARDRUN_TORCH_VERSION},
                   {"compiler", __VERSION__},
                   {"cuda", or_null(gpus.cuda_version)},
                   {"libtorch_cuda", or_null(gpus.torch_cuda_version)},
                   {"cuda_driver", or_null(gpus.driver_version)},
                   {"nccl", or_null(gpus.nccl_version)}}},
                 {"host",
                  {{"name", std::string(names.nodename)},
                   {"system", fmt::format("{} {} {}", names.sysname, names.release, names.machine)}}},
                 {"cpu",
                  {{"name", proc_field("/proc/cpuinfo", "model name")},
                   {"cores", usable_cores()},
                   {"instruction_set", instruction_set()}}},
                 {"memory",
                  {{"total_bytes", read_number("/proc/meminfo", "MemTotal:").value_or(0)},
                   {"available_bytes", read_number("/proc/meminfo", "MemAvailable:").value_or(0)}}},
                 {"gpus", Json::array()},
                 {"interfaces", network_interfaces()},
                 {"infiniband", infiniband_devices()},
                 {"environment", settings()}};
  for (const ops::GpuProperties& gpu : gpus.devices) {
    report["gpus"].push_back({{"name", gpu.name},
                              {"capability", fmt::format("{}.{}", gpu.major, gpu.minor)},
                              {"memory_bytes", gpu.memory_bytes}});
  }
  return report;
}

template <typename... Args>
void print_row(std::string_view heading, fmt::format_string<Args...> format, Args&&... args) {
  fmt::print("{:<12}{}\n", heading, fmt::format(format, std::forward<Args>(args)...));
}

void print_survey(const Json& report, const Gpus& gpus) {
  const auto text = [](const Json& value) { return value.get<std::string>(); };
  const auto bytes = [](const Json& value) { return format_bytes(value.get<std::int64_t>()); };
  const auto words = [](const Json& list) {
    return fmt::to_string(fmt::join(list.get<std::vector<std::string>>(), " "));
  };
  print_row("shardrun", "{}, with LibTorch {} and compiler {}", SHARDRUN_VERSION, SHARDRUN_TORCH_VERSION,
            __VERSION__);
  if (!gpus.cuda_version.empty() || !gpus.torch_cuda_version.empty()) {
    const auto or_none = [](const std::string& version) { return version.empty() ? "none" : version; };
    print_row("CUDA", "kernels {}, LibTorch {}, driver {}, NCCL {}", or_none(gpus.cuda_version),
              or_none(gpus.torch_cuda_version), or_none(gpus.driver_version), or_none(gpus.nccl_version));
  }
  print_row("Host", "{}, {}", text(report["host"]["name"]), text(report["host"]["system"]));
  const Json& cpu = report["cpu"];
  print_row("CPU", "{}, {} cores, {} kernels", text(cpu["name"]).empty() ? "unknown" : text(cpu["name"]),
            cpu["cores"].get<int>(), text(cpu["instruction_set"]));
  print_row("Memory", "{}, of which {} is available", bytes(report["memory"]["total_bytes"]),
            bytes(report["memory"]["available_bytes"]));
  if (gpus.devices.empty()) print_row("GPU", "none: {}", gpus.why_none);
  for (int index = 0; const Json& gpu : report["gpus"]) {
    print_row(fmt::format("GPU {}", index++), "{}, capability {}, {}", text(gpu["name"]),
              text(gpu["capability"]), bytes(gpu["memory_bytes"]));
  }
  for (const Json& interface : report["interfaces"]) {
    print_row("Network", "{}{}: {}", text(interface["name"]), interface["up"].get<bool>() ? "" : " (down)",
              words(interface["addresses"]));
  }
  if (!report["infiniband"].empty()) print_row("InfiniBand", "{}", words(report["infiniband"]));
  for (const Json& setting : report["environment"]) print_row("Setting", "{}", text(setting));
  fmt::print("\n");
  std::fflush(stdout);
}

/// Gloo and NCCL log to stdout, which is for the report alone.
std::vector<SelfTest> run_self_tests_aside(const Gpus& gpus) {
  const int report = ::dup(STDOUT_FILENO);
  ::dup2(STDERR_FILENO, STDOUT_FILENO);
  std::cout.setstate(std::ios::failbit);  // Only Gloo's greetings go this way.
  std::vector<SelfTest> tests = run_self_tests(gpus);
  std::fflush(stdout);
  ::dup2(report, STDOUT_FILENO);
  ::close(report);
  return tests;
}

}  // namespace

int doctor_command(const std::vector<std::string>& arguments) {
  const bool json = wants_json(arguments);
  const Gpus gpus = survey_gpus();
  Json report = survey(gpus);
  // First, because it matters most when a self-test crashes.
  if (!json) print_survey(report, gpus);

  const std::vector<SelfTest> tests = run_self_tests_aside(gpus);
  const bool ok = std::ranges::count(tests, Verdict::kFailed, &SelfTest::verdict) == 0;
  if (json) {
    for (const SelfTest& test : tests) {
      report["self_tests"].push_back(
          {{"name", test.name}, {"result", name_of(test.verdict)}, {"detail", test.detail}});
    }
    report["ok"] = ok;
    fmt::print("{}\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
  } else {
    for (const SelfTest& test : tests) print_row(name_of(test.verdict), "{}: {}", test.name, test.detail);
  }
  if (ok) return 0;
  // Exit handlers could wait for a rank that hangs.
  std::fflush(stdout);
  std::_Exit(1);
}

}  // namespace shardrun::worker
