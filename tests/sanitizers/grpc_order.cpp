// TSan cannot see how gRPC orders its threads, as the library is not instrumented. These definitions take the
// place of the library's, tell TSan of the order that each one promises, and call the real ones.

#include <utility>

#include <absl/status/status.h>
#include <absl/synchronization/mutex.h>
#include <dlfcn.h>
#include <grpc/grpc.h>
#include <sanitizer/tsan_interface.h>

namespace {

/// The library's function of the same name as the one that calls this.
template <typename Function>
[[gnu::noinline]] Function* replaced() {
  Dl_info caller{};
  ::dladdr(__builtin_return_address(0), &caller);
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, caller.dli_sname));
}

}  // namespace

// A batch starts before it completes.
grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops, void* tag,
                                      void* reserved) {
  static auto* const real = replaced<decltype(grpc_call_start_batch)>();
  __tsan_release(tag);
  return real(call, ops, nops, tag, reserved);
}

struct grpc_cq_completion;

void grpc_cq_end_op(grpc_completion_queue* queue, void* tag, absl::Status error,
                    void (*done)(void*, grpc_cq_completion*), void* context, grpc_cq_completion* storage,
                    bool internal) {
  static auto* const real = replaced<decltype(grpc_cq_end_op)>();
  __tsan_acquire(tag);
  real(queue, tag, std::move(error), done, context, storage, internal);
}

namespace absl {

// Under TSan the header calls this, which an ordinary build of the library lacks.
void Mutex::Dtor() {}

void Mutex::lock() {
  static auto* const real = replaced<void(Mutex*)>();
  real(this);
  __tsan_acquire(this);
}

void Mutex::unlock() {
  static auto* const real = replaced<void(Mutex*)>();
  __tsan_release(this);
  real(this);
}

bool CondVar::WaitCommon(Mutex* mutex, synchronization_internal::KernelTimeout timeout) {
  static auto* const real = replaced<bool(CondVar*, Mutex*, synchronization_internal::KernelTimeout)>();
  __tsan_release(mutex);
  const bool timed_out = real(this, mutex, timeout);
  __tsan_acquire(mutex);
  return timed_out;
}

}  // namespace absl
