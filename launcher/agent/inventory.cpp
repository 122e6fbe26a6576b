#include "launcher/agent/inventory.h"

#include <algorithm>
#include <array>
#include <climits>
#include <csignal>
#include <cstdlib>
#include <fstream>

#include <dlfcn.h>
#include <fmt/ranges.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "launcher/system/descriptor.h"
#include "launcher/system/this_host.h"
#include "runtime/base/error.h"
#include "runtime/base/host_cores.h"
#include "runtime/config/keys.h"

namespace shardrun::launcher {
namespace {

constexpr const char* kVisibleDevices = "CUDA_VISIBLE_DEVICES";

// CUresult values, and one of ours.
constexpr int kNoLibrary = -1;
constexpr int kStubLibrary = 34;
constexpr int kNoDevice = 100;

constexpr int kMaxGpus = 128;
using Uuid = std::array<unsigned char, 16>;

struct DriverAnswer {
  int error = 0;
  int gpus = 0;
  /// All zeros where the driver does not tell.
  std::array<Uuid, kMaxGpus> ids{};
};
static_assert(sizeof(DriverAnswer) <= PIPE_BUF, "one read must get all of it");

DriverAnswer ask_driver(const std::string& library) {
  void* driver = ::dlopen(library.c_str(), RTLD_NOW);
  if (driver == nullptr) return {.error = kNoLibrary};
  auto* init = reinterpret_cast<int (*)(unsigned)>(::dlsym(driver, "cuInit"));
  auto* get_count = reinterpret_cast<int (*)(int*)>(::dlsym(driver, "cuDeviceGetCount"));
  if (init == nullptr || get_count == nullptr) return {.error = kNoLibrary};
  DriverAnswer answer{.error = init(0)};
  if (answer.error == 0) answer.error = get_count(&answer.gpus);
  // The second version tells the slices of a partitioned GPU apart.
  auto* get_uuid = reinterpret_cast<int (*)(Uuid*, int)>(::dlsym(driver, "cuDeviceGetUuid_v2"));
  for (int gpu = 0; get_uuid != nullptr && gpu < std::min(answer.gpus, kMaxGpus); ++gpu)
    get_uuid(&answer.ids[gpu], gpu);
  return answer;
}

[[noreturn]] void refuse_driver(const std::string& symptom) {
  throw InputError(
      "the NVIDIA driver on {} {}; check it with nvidia-smi, or use --device cpu (for `run`, an empty "
      "CUDA_VISIBLE_DEVICES)",
      host_name(), symptom);
}

DriverAnswer ask_driver_in_child(const std::string& library, std::chrono::milliseconds patience) {
  Pipe pipe = Pipe::open();
  const pid_t child = ::fork();
  if (child < 0) throw_system_error("start a process to count the GPUs");
  if (child == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    const DriverAnswer answer = ask_driver(library);
    ::_exit(::write(pipe.write_end.get(), &answer, sizeof answer) < 0 ? 1 : 0);
  }
  pipe.write_end = Descriptor();
  pollfd readable{.fd = pipe.read_end.get(), .events = POLLIN};
  if (::poll(&readable, 1, static_cast<int>(patience.count())) <= 0) {
    // A process stuck in a driver may never die, so it is not waited for.
    ::kill(child, SIGKILL);
    refuse_driver(fmt::format("did not answer in {:g} s", static_cast<double>(patience.count()) / 1000));
  }
  DriverAnswer answer;
  const bool answered = ::read(pipe.read_end.get(), &answer, sizeof answer) == sizeof answer;
  ::waitpid(child, nullptr, WNOHANG);
  if (!answered) refuse_driver("crashed when asked for its GPUs");
  return answer;
}

std::vector<std::string> ids_in(const DriverAnswer& answer) {
  std::vector<std::string> ids;
  for (int gpu = 0; gpu < std::min(answer.gpus, kMaxGpus) && answer.ids[gpu] != Uuid{}; ++gpu)
    ids.push_back(fmt::format("{:02x}", fmt::join(answer.ids[gpu], "")));
  return ids;
}

/// Identifies the running kernel, so it is the same in all of a host's containers.
std::string kernel_id() {
  std::string id;
  return std::ifstream("/proc/sys/kernel/random/boot_id") >> id ? id : host_name();
}

std::optional<int> threads_chosen_by_user() {
  const auto threads = static_cast<int>(std::strtol(own_variable("OMP_NUM_THREADS").c_str(), nullptr, 10));
  return threads > 0 ? std::optional(threads) : std::nullopt;
}

}  // namespace

std::string version() { return SHARDRUN_VERSION; }

GpuCount count_gpus(const std::string& library, std::chrono::milliseconds patience) {
  const char* visible = std::getenv(kVisibleDevices);
  if (visible != nullptr && *visible == '\0') return {.reason = "CUDA_VISIBLE_DEVICES is empty"};
  const DriverAnswer answer = ask_driver_in_child(library, patience);
  if (answer.error == kNoLibrary || answer.error == kStubLibrary)
    return {.reason = "there is no NVIDIA driver"};
  if (answer.error == 0 && answer.gpus > 0) return {.gpus = answer.gpus, .ids = ids_in(answer)};
  const std::string context =
      visible == nullptr ? "" : fmt::format(" with CUDA_VISIBLE_DEVICES='{}'", visible);
  if (answer.error != 0 && answer.error != kNoDevice) {
    refuse_driver(fmt::format("failed to start{} (CUDA error {})", context, answer.error));
  }
  return {.reason = "the driver shows none" + context};
}

std::string select_devices(const char* visible, const std::vector<int>& devices) {
  if (visible == nullptr) return fmt::format("{}", fmt::join(devices, ","));
  const std::vector<std::string> names = config::split(visible, ",");
  std::vector<std::string> chosen;
  for (const int device : devices) {
    if (device < 0 || device >= std::ssize(names)) {
      throw InputError("slot {} of {} was asked for, but CUDA_VISIBLE_DEVICES there is '{}'", device,
                       host_name(), visible);
    }
    chosen.push_back(names[device]);
  }
  return fmt::format("{}", fmt::join(chosen, ","));
}

Node take_inventory(config::DeviceChoice device, const Share& share) {
  const auto count = [] {
    // Without persistence mode, the driver takes seconds to wake each GPU.
    return count_gpus("libcuda.so.1", std::chrono::seconds(90));
  };
  GpuCount found = device == config::DeviceChoice::kCpu ? GpuCount{} : count();
  if (!share.devices.empty() && found.gpus > 0) {
    ::setenv(kVisibleDevices, select_devices(std::getenv(kVisibleDevices), share.devices).c_str(),
             /*overwrite=*/1);
    found = count();
  }
  const std::vector<int> cpus = allowed_cpus();
  return {.host = share.name.empty() ? host_name() : share.name,
          .cores = usable_cores(),
          .gpus = found.gpus,
          .no_gpu_reason = found.reason,
          .threads_per_worker = threads_chosen_by_user(),
          .workers = share.workers,
          .is_task = share.is_task,
          .gpu_ids = found.ids,
          .cpus = cpus,
          .kernel_id = kernel_id()};
}

}  // namespace shardrun::launcher
