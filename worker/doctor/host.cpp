#include "worker/doctor/host.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string_view>

#include <fmt/format.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "runtime/base/host_cores.h"
#include "runtime/base/host_memory.h"
#include "runtime/base/host_network.h"

namespace shardrun::worker {
namespace {

/// The value in the first line of the form "name: value".
std::string proc_field(const char* path, std::string_view name) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with(name) && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "";
}

std::vector<NetworkInterface> network_interfaces() {
  std::vector<NetworkInterface> interfaces;
  for (const HostAddress& one : host_addresses()) {
    auto interface = std::ranges::find(interfaces, one.interface, &NetworkInterface::name);
    if (interface == interfaces.end())
      interface = interfaces.insert(interface, {.name = one.interface, .up = one.up});
    interface->addresses.push_back(one.address);
  }
  return interfaces;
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

/// People paste this report in public, so it shows nothing that could hold a token.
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

}  // namespace

Host survey_host() {
  utsname names{};
  ::uname(&names);
  return {.name = names.nodename,
          .system = fmt::format("{} {} {}", names.sysname, names.release, names.machine),
          .processor = proc_field("/proc/cpuinfo", "model name"),
          .cores = usable_cores(),
          .memory_bytes = read_number("/proc/meminfo", "MemTotal:").value_or(0),
          .available_memory_bytes = read_number("/proc/meminfo", "MemAvailable:").value_or(0),
          .interfaces = network_interfaces(),
          .infiniband_devices = infiniband_devices(),
          .settings = settings()};
}

}  // namespace shardrun::worker
