#include "launcher/agent/inventory.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <thread>

#include <dlfcn.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "launcher/agent/descriptor.h"
#include "runtime/base/error.h"

namespace shardrun::launcher {
namespace {

constexpr bool kBuiltWithCuda = SHARDRUN_BUILT_WITH_CUDA;

// CUresult values, and one of ours.
constexpr int kNoLibrary = -1;
constexpr int kStubLibrary = 34;
constexpr int kNoDevice = 100;

struct DriverAnswer {
  int error = 0;
  int gpus = 0;
};

DriverAnswer ask_driver(const std::string& library) {
  void* driver = ::dlopen(library.c_str(), RTLD_NOW);
  if (driver == nullptr) return {.error = kNoLibrary};
  auto* init = reinterpret_cast<int (*)(unsigned)>(::dlsym(driver, "cuInit"));
  auto* get_count = reinterpret_cast<int (*)(int*)>(::dlsym(driver, "cuDeviceGetCount"));
  if (init == nullptr || get_count == nullptr) return {.error = kNoLibrary};
  DriverAnswer answer{.error = init(0)};
  if (answer.error == 0) answer.error = get_count(&answer.gpus);
  return answer;
}

[[noreturn]] void refuse_driver(const std::string& symptom) {
  throw InputError("the NVIDIA driver on {} {}; check it with nvidia-smi, or use --device cpu", host_name(),
                   symptom);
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

int usable_cores() {
  cpu_set_t allowed;
  const int cores = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : static_cast<int>(std::thread::hardware_concurrency());
  return std::max(1, std::min(cores, cpu_quota("/sys/fs/cgroup").value_or(cores)));
}

std::optional<int> threads_chosen_by_user() {
  const char* text = std::getenv("OMP_NUM_THREADS");
  const auto threads = text == nullptr ? 0 : static_cast<int>(std::strtol(text, nullptr, 10));
  return threads > 0 ? std::optional(threads) : std::nullopt;
}

}  // namespace

std::string host_name() {
  std::array<char, 256> name{};
  return ::gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "localhost";
}

GpuCount count_gpus(const std::string& library, std::chrono::milliseconds patience) {
  const DriverAnswer answer = ask_driver_in_child(library, patience);
  if (answer.error == kNoLibrary || answer.error == kStubLibrary)
    return {.reason = "there is no NVIDIA driver"};
  if (answer.error == 0 && answer.gpus > 0) return {.gpus = answer.gpus};
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  const std::string context =
      visible == nullptr ? "" : fmt::format(" with CUDA_VISIBLE_DEVICES='{}'", visible);
  if (answer.error != 0 && answer.error != kNoDevice) {
    refuse_driver(fmt::format("failed to start{} (CUDA error {})", context, answer.error));
  }
  return {.reason = "the driver shows none" + context};
}

std::optional<int> cpu_quota(const std::filesystem::path& root) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(root / "cpu.max") >> quota >> period)) {
    std::ifstream(root / "cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream(root / "cpu/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::ceil(quota / period));
}

Node take_inventory(config::DeviceChoice device) {
  GpuCount found{.reason = "this is the CPU flavour of shardrun (SHARDRUN_FLAVOR=cuda builds the other)"};
  if (kBuiltWithCuda && device != config::DeviceChoice::kCpu) {
    // Without persistence mode, the driver takes seconds to wake each GPU.
    found = count_gpus("libcuda.so.1", std::chrono::seconds(90));
  }
  return {.host = host_name(),
          .cores = usable_cores(),
          .gpus = found.gpus,
          .no_gpu_reason = found.reason,
          .threads_per_worker = threads_chosen_by_user()};
}

}  // namespace shardrun::launcher
