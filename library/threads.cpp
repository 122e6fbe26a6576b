#include "shardrun/threads.h"

#include "runtime/zero/dispatch/engine_lock.h"
#include "runtime/zero/dispatch/interceptor.h"

namespace shardrun::threads {

Turn::Turn() : call_(std::make_unique<zero::EngineCall>()) {}
Turn::~Turn() = default;

void set_waiting(void (*wait)(c10::function_ref<void()>)) { zero::EngineLock::set_waiting(wait); }
void stop_others() { zero::EngineLock::keep_forever(); }

bool is_intercepted_everywhere(const at::Tensor& tensor) { return zero::is_intercepted_everywhere(tensor); }

}  // namespace shardrun::threads
