#include "runtime/comm/nccl.h"

#include <atomic>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>

#include "runtime/base/error.h"
#include "runtime/comm/backend_transport.h"
#include "runtime/comm/nccl_api.h"
#include "runtime/ops/gpu.h"

namespace shardrun::comm {
namespace {

using nccl::Result;

constexpr const char* kNcclLibrary = "libnccl.so.2";

/// PyTorch's own copy if it has loaded one, since two copies in a process would not know of each other.
void* nccl_library() {
  static void* const library = [] {
    void* loaded = ::dlopen(kNcclLibrary, RTLD_NOW | RTLD_NOLOAD);
    return loaded != nullptr ? loaded : ::dlopen(kNcclLibrary, RTLD_NOW);
  }();
  return library;
}

void* find_in_nccl(const char* name) {
  if (nccl_library() == nullptr) {
    throw InputError(
        "several GPUs need NCCL, but PyTorch has not loaded {} and the system has none; "
        "install a PyTorch with NCCL, or add that library's folder to LD_LIBRARY_PATH",
        kNcclLibrary);
  }
  void* function = ::dlsym(nccl_library(), name);
  if (function == nullptr) throw InputError("{} has no {}; use NCCL 2.13 or later", kNcclLibrary, name);
  return function;
}

struct NcclFunctions {
// NOLINTBEGIN(bugprone-macro-parentheses): it declares a member.
#define SHARDRUN_NCCL_FUNCTION(name) \
  decltype(&nccl::name) name = reinterpret_cast<decltype(&nccl::name)>(find_in_nccl(#name))
  // NOLINTEND(bugprone-macro-parentheses)
  SHARDRUN_NCCL_FUNCTION(ncclGetErrorString);
  SHARDRUN_NCCL_FUNCTION(ncclGetLastError);
  SHARDRUN_NCCL_FUNCTION(ncclGetUniqueId);
  SHARDRUN_NCCL_FUNCTION(ncclCommInitRank);
  SHARDRUN_NCCL_FUNCTION(ncclCommGetAsyncError);
  SHARDRUN_NCCL_FUNCTION(ncclCommDestroy);
  SHARDRUN_NCCL_FUNCTION(ncclCommAbort);
  SHARDRUN_NCCL_FUNCTION(ncclGroupStart);
  SHARDRUN_NCCL_FUNCTION(ncclGroupEnd);
  SHARDRUN_NCCL_FUNCTION(ncclAllGather);
  SHARDRUN_NCCL_FUNCTION(ncclReduceScatter);
  SHARDRUN_NCCL_FUNCTION(ncclSend);
  SHARDRUN_NCCL_FUNCTION(ncclRecv);
#undef SHARDRUN_NCCL_FUNCTION
};

class NcclTransport final : public BackendTransport {
 public:
  NcclTransport(KeyValueStore& store, const std::string& key, const GroupOptions& options, Summing summing)
      : BackendTransport(options, summing, kDeviceStagingBytes) {
    nccl::UniqueId id{};
    if (rank_ == 0) {
      require(api_.ncclGetUniqueId(&id), "start-up");
      store.set(key, {id.bytes.begin(), id.bytes.end()});
    } else {
      store.get(key).copy(id.bytes.data(), id.bytes.size());
    }
    require(api_.ncclCommInitRank(&communicator_, world_size_, id, rank_), "start-up");
  }

  ~NcclTransport() override {
    // An orderly end flushes what peers still wait for, but may itself wait for them.
    end(failed_ || std::uncaught_exceptions() > 0 ? api_.ncclCommAbort : api_.ncclCommDestroy);
  }

  void plain_all_gather(const at::Tensor& own, const at::Tensor& whole) override {
    require(api_.ncclAllGather(own.const_data_ptr(), whole.data_ptr(), own.nbytes(), nccl::Type::kByte,
                               open_communicator(), ops::native_stream(device_)),
            "a gather");
  }

  void plain_all_to_all(const Exchange& exchange) override {
    constexpr std::string_view kDuring = "an exchange of gradients";
    const auto* outgoing = static_cast<const std::byte*>(exchange.from.const_data_ptr());
    auto* incoming = static_cast<std::byte*>(exchange.to.data_ptr());
    nccl::Communicator* communicator = open_communicator();
    void* stream = ops::native_stream(device_);
    require(api_.ncclGroupStart(), kDuring);
    // ncclGroupEnd() returns the first error of these.
    for (int peer = 0; peer < world_size_; ++peer) {
      const std::size_t sent = exchange.sends[peer] * exchange.from.itemsize();
      const std::size_t received = exchange.receives[peer] * exchange.to.itemsize();
      api_.ncclSend(outgoing, sent, nccl::Type::kByte, peer, communicator, stream);
      api_.ncclRecv(incoming, received, nccl::Type::kByte, peer, communicator, stream);
      outgoing += sent;
      incoming += received;
    }
    require(api_.ncclGroupEnd(), kDuring);
  }

  void plain_reduce_scatter(const at::Tensor& from, const at::Tensor& to) override {
    require(api_.ncclReduceScatter(from.const_data_ptr(), to.data_ptr(), to.numel(), nccl::Type::kFloat,
                                   nccl::Operation::kSum, open_communicator(), ops::native_stream(device_)),
            "a sum of gradients");
  }

  void check() override {
    const std::lock_guard lock(mutex_);
    if (communicator_ == nullptr) return;
    const Result state = asynchronous_state();
    if (state != Result::kSuccess && state != Result::kInProgress) fail(state, "a collective on the GPU");
  }

  void close() override { end(api_.ncclCommDestroy); }

 private:
  nccl::Communicator* open_communicator() const {
    if (communicator_ == nullptr) throw Error("this rank has left the job, and can make no more collectives");
    return communicator_;
  }

  Result asynchronous_state() const {
    Result state = Result::kSuccess;
    const Result asked = api_.ncclCommGetAsyncError(communicator_, &state);
    return asked == Result::kSuccess ? state : asked;
  }

  void require(Result result, std::string_view during) {
    // With NCCL_COMM_BLOCKING=0, a call returns before its kernel is on the stream.
    for (; result == Result::kInProgress; result = asynchronous_state()) std::this_thread::yield();
    if (result != Result::kSuccess) fail(result, during);
  }

  [[noreturn]] void fail(Result result, std::string_view during) {
    failed_ = true;
    const std::string_view detail = api_.ncclGetLastError(communicator_);
    const std::string message =
        fmt::format("NCCL failed on rank {} during {}: {}{}{}; NCCL_DEBUG=INFO shows more", rank_, during,
                    api_.ncclGetErrorString(result), detail.empty() ? "" : ": ", detail);
    if (result == Result::kRemoteError) throw PeerError("{}", message);
    throw Error("{}", message);
  }

  /// Ends the communicator with `how`, once. The results are already in, so a failure here does not matter.
  void end(Result (*how)(nccl::Communicator*)) {
    std::unique_lock lock(mutex_);
    nccl::Communicator* communicator = std::exchange(communicator_, nullptr);
    lock.unlock();
    if (communicator != nullptr) how(communicator);
  }

  const NcclFunctions api_;
  /// Keeps check() from a communicator that is ending.
  std::mutex mutex_;
  nccl::Communicator* communicator_ = nullptr;
  std::atomic<bool> failed_ = false;
};

}  // namespace

std::optional<int> nccl_version() {
  if (nccl_library() == nullptr) return std::nullopt;
  int version = 0;
  reinterpret_cast<decltype(&nccl::ncclGetVersion)>(find_in_nccl("ncclGetVersion"))(&version);
  return version;
}

std::unique_ptr<Transport> nccl_transport(KeyValueStore& store, const std::string& prefix,
                                          GroupOptions options, bool one_host) {
  // NCCL takes the thread's current device.
  const c10::DeviceGuard guard(options.device);
  options.device = guard.current_device();
  return std::make_unique<NcclTransport>(store, prefix + "id", options,
                                         one_host ? Summing::kAllToAll : Summing::kWidened);
}

}  // namespace shardrun::comm
