#include "worker/doctor/host.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <memory>
#include <string_view>

#include <fmt/format.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "runtime/base/host_cores.h"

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

std::int64_t meminfo_bytes(std::string_view name) {
  return 1024 * std::strtoll(proc_field("/proc/meminfo", name).c_str(), nullptr, 10);
}

/// Empty for anything but IP.
std::string numeric_address(const sockaddr* address) {
  if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6)) return "";
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  char text[NI_MAXHOST];
  return ::getnameinfo(address, size, text, sizeof(text), nullptr, 0, NI_NUMERICHOST) == 0 ? text : "";
}

std::vector<NetworkInterface> network_interfaces() {
  std::vector<NetworkInterface> interfaces;
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) return interfaces;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    std::string address = numeric_address(entry->ifa_addr);
    if (address.empty()) continue;
    auto interface = std::ranges::find(interfaces, entry->ifa_name, &NetworkInterface::name);
    if (interface == interfaces.end()) {
      interface =
          interfaces.insert(interface, {.name = entry->ifa_name, .up = (entry->ifa_flags & IFF_UP) != 0});
    }
    interface->addresses.push_back(std::move(address));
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
          .memory_bytes = meminfo_bytes("MemTotal"),
          .available_memory_bytes = meminfo_bytes("MemAvailable"),
          .interfaces = network_interfaces(),
          .infiniband_devices = infiniband_devices(),
          .settings = settings()};
}

}  // namespace shardrun::worker
