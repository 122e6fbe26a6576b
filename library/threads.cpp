#include "shardrun/threads.h"

#include "runtime/zero/dispatch/engine_lock.h"
#include "runtime/zero/rounds/plain_mode.h"

namespace shardrun::threads {

Turn::Turn() : call_(std::make_unique<zero::EngineCall>()) {}
Turn::~Turn() = default;

void set_waiting(void (*wait)(c10::function_ref<void()>)) { zero::EngineLock::set_waiting(wait); }
void stop_others() { zero::EngineLock::keep_forever(); }

c10::DispatchKey interceptor_key() { return zero::kInterceptorKey; }

}  // namespace shardrun::threads
