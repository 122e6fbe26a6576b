#include "runtime/ops/gpu.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <mutex>
#include <vector>

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>
#include <fmt/ranges.h>
#include <link.h>

#include "runtime/base/error.h"

namespace shardrun::ops {
namespace {

using kernels::cuda::Module;

constexpr const char* kModuleVariable = "SHARDRUN_CUDA_MODULE";
/// CUDA 13 dropped the GPUs before Turing. PyPI's PyTorch has been built with it since 2.11.
constexpr int kCuda13 = 13000;
constexpr int kTuring = 75;

/// The program or the shared library that this code was linked into.
std::filesystem::path own_binary() {
  Dl_info info{};
  void* found = nullptr;
  ::dladdr1(reinterpret_cast<void*>(&own_binary), &info, &found, RTLD_DL_LINKMAP);
  // For a program, `info` has only what was typed to start it.
  const char* library = found == nullptr ? "" : static_cast<const link_map*>(found)->l_name;
  return std::filesystem::weakly_canonical(*library == 0 ? "/proc/self/exe" : library);
}

std::filesystem::path find_module() {
  if (const char* chosen = std::getenv(kModuleVariable); chosen != nullptr && *chosen != 0) {
    if (std::filesystem::exists(chosen)) return std::filesystem::absolute(chosen);
    throw InputError("{} is '{}', which does not exist; unset it", kModuleVariable, chosen);
  }
  std::filesystem::path path = own_binary().parent_path().parent_path() / "lib/shardrun/cuda.so";
  if (std::filesystem::exists(path)) return path;
  throw InputError(
      "this build of shardrun has no CUDA kernels ({} is missing); build it where nvcc is installed "
      "(SHARDRUN_FLAVOR=cuda in a checkout), or use --device cpu",
      path.string());
}

const Module& load_module() {
  const std::string path = find_module();
  void* library = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr)
    throw InputError("cannot load the CUDA kernels: {}; install shardrun again", ::dlerror());
  auto* table = reinterpret_cast<decltype(&shardrun_cuda_module)>(::dlsym(library, "shardrun_cuda_module"));
  if (table == nullptr || table()->version != Module::kVersion) {
    throw InputError("{} is not the CUDA module of this version of shardrun; install shardrun again", path);
  }
  return *table();
}

int index_of(c10::Device gpu) {
  return (gpu.has_index() ? gpu : c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice()).index();
}

using GetStream = std::int32_t (*)(std::int32_t device, void** stream);

GetStream find_get_stream() {
  constexpr const char* kName = "aoti_torch_get_current_cuda_stream";
  void* function = ::dlsym(RTLD_DEFAULT, kName);
  if (function == nullptr) {
    // Python does not make the symbols of its modules' libraries global.
    if (void* torch = ::dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD)) function = ::dlsym(torch, kName);
  }
  if (function == nullptr) throw Error("this PyTorch has no {}; install one with CUDA", kName);
  return reinterpret_cast<GetStream>(function);
}

std::string list_architectures(const Module& module) {
  std::string list;
  for (const int architecture : module.architectures) {
    if (architecture > 0) list += fmt::format("{}sm_{}", list.empty() ? "" : ", ", architecture / 10);
  }
  return list;
}

/// The number after each `prefix`: 90 for "code=sm_90a".
std::vector<int> numbers_after(std::string_view prefix, std::string_view text) {
  std::vector<int> numbers;
  for (std::size_t at = text.find(prefix); at != std::string_view::npos; at = text.find(prefix, at + 1)) {
    std::from_chars(text.data() + at + prefix.size(), text.data() + text.size(), numbers.emplace_back());
  }
  return numbers;
}

std::string describe(const GpuProperties& gpu) {
  return fmt::format("{} (compute capability {}.{})", gpu.name, gpu.major, gpu.minor);
}

}  // namespace

const Module& gpu_module() {
  static const Module& module = load_module();
  return module;
}

GpuProperties gpu_properties(c10::Device device) {
  static std::mutex mutex;
  static std::map<int, GpuProperties> known;
  const int index = index_of(device);
  {
    const std::lock_guard lock(mutex);
    if (const auto entry = known.find(index); entry != known.end()) return entry->second;
  }
  kernels::cuda::Properties found{};
  check_status(gpu_module().properties(index, &found), device);
  const std::lock_guard lock(mutex);
  return known[index] = {.name = found.name,
                         .major = found.major,
                         .minor = found.minor,
                         .memory_bytes = found.memory_bytes};
}

void* native_stream(c10::Device device) {
  static const GetStream get_stream = find_get_stream();
  void* stream = nullptr;
  if (get_stream(index_of(device), &stream) != 0) throw Error("PyTorch has no stream on {}", device.str());
  return stream;
}

std::string torch_problem(const TorchOnGpu& facts) {
  const int capability = facts.gpu.major * 10 + facts.gpu.minor;
  const std::string gpu = describe(facts.gpu);
  const std::string advice = fmt::format(
      "install {}, and then shardrun again; or use --device cpu",
      capability < kTuring || facts.driver_version < kCuda13
          ? "PyTorch 2.10 (pip install --force-reinstall torch==2.10.0) or a cu126 build of a later one"
          : "a current PyTorch with CUDA (pip install --force-reinstall torch)");

  if (!facts.torch_sees_gpus) {
    if (facts.torch_cuda_version == 0) {
      return fmt::format("this PyTorch was built without CUDA, so it cannot use {}; {}", gpu, advice);
    }
    return fmt::format(
        "this PyTorch, built for CUDA {}, does not see {}, whose driver is for up to CUDA {}; {}",
        format_cuda_version(facts.torch_cuda_version), gpu, format_cuda_version(facts.driver_version),
        advice);
  }

  const std::vector<int> binaries = numbers_after("code=sm_", facts.torch_config);
  const std::vector<int> ptx = numbers_after("code=compute_", facts.torch_config);
  const auto older = [&](int architecture) { return architecture <= capability; };
  const auto fits = [&](int architecture) {
    return architecture / 10 == facts.gpu.major && older(architecture);
  };
  if (binaries.empty() || std::ranges::any_of(binaries, fits) || std::ranges::any_of(ptx, older)) return {};
  return fmt::format("this PyTorch has no kernels for {}, only for sm_{}; {}", gpu,
                     fmt::join(binaries, ", sm_"), advice);
}

void require_gpu(c10::Device device) {
  const Module& module = gpu_module();
  const at::CUDAHooksInterface& torch = at::detail::getCUDAHooks();
  const bool sees_gpus = torch.hasCUDA();
  if (!sees_gpus && !device.has_index()) device.set_index(0);
  const GpuProperties gpu = gpu_properties(device);
  {
    c10::OptionalDeviceGuard guard;
    if (sees_gpus) guard.reset_device(device);
    check_status(module.load_kernels(index_of(device)), device);
  }
  const bool has_cuda = torch.hasCUDART();
  const std::string problem =
      torch_problem({.torch_cuda_version = has_cuda ? static_cast<int>(torch.versionCUDART()) : 0,
                     .torch_sees_gpus = sees_gpus,
                     .torch_config = has_cuda && sees_gpus ? torch.showConfig() : "",
                     .driver_version = module.driver_version(),
                     .gpu = gpu});
  if (!problem.empty()) throw InputError("{}", problem);
}

void check_status(kernels::cuda::Status status, c10::Device device) {
  if (status == kernels::cuda::kSuccess) return;
  const Module& module = gpu_module();
  const std::string built_with = format_cuda_version(module.runtime_version);
  const int driver = module.driver_version();
  if (driver == 0 || status == kernels::cuda::kStubDriver) throw InputError("there is no NVIDIA driver");
  if (status == kernels::cuda::kDriverTooOld || status == kernels::cuda::kPtxTooNew) {
    throw InputError(
        "the NVIDIA driver is for up to CUDA {}, and shardrun's kernels were built with CUDA {}; update the "
        "driver, or build shardrun with an older nvcc",
        format_cuda_version(driver), built_with);
  }
  if (status == kernels::cuda::kNoKernelImage) {
    const GpuProperties gpu = gpu_properties(device);
    const int capability = gpu.major * 10 + gpu.minor;
    throw InputError("this build of shardrun has no kernels for {}, only for {}; {}", describe(gpu),
                     list_architectures(module),
                     capability < 70 ? "it needs compute capability 7.0 or more, or --device cpu"
                                     : fmt::format("build it with CUDAARCHS={}{}", capability,
                                                   capability < 75 ? " and the nvcc of CUDA 12" : ""));
  }
  throw Error("CUDA error {} on {}: {}", status, device.str(), module.error_text(status));
}

std::string format_cuda_version(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

}  // namespace shardrun::ops
