#pragma once

#include <memory>

#include <c10/core/DispatchKey.h>
#include <c10/util/FunctionRef.h>

namespace shardrun::zero {
struct EngineCall;
}

/// For a binding to another language; see Note [Threads]. A C++ program needs none of this.
namespace shardrun::threads {

/// While it lives, other threads wait before they use a parameter or an engine. The calls in binding.h need
/// it.
class Turn {
 public:
  Turn();
  ~Turn();

 private:
  std::unique_ptr<zero::EngineCall> call_;
};

/// A thread that has to wait for its turn does so by passing a function to `wait`, which must call it.
void set_waiting(void (*wait)(c10::function_ref<void()>));
/// For a process that exits. From now on, other threads stop at their next use of a parameter or an engine.
void stop_others();

/// The dispatch key that parameters, their views and the threads that use them carry.
c10::DispatchKey interceptor_key();

}  // namespace shardrun::threads
