#pragma once

#include <cstdint>

#include <c10/core/DeviceGuard.h>
#include <c10/util/FunctionRef.h>

namespace shardrun::zero {

// Note [Threads]
// Any thread may use the parameters and call the engines. A parameter and its views carry the interceptor's
// dispatch key, so their operators reach it on a thread that has never been seen. One lock for the whole
// process then makes the threads take turns. It is held through each operator on a parameter and through each
// call of an engine, so nothing is evicted or updated under an operator, and a rank is in one round at a
// time. The other ranks cannot tell which thread has posted a need; see Note [Rounds].
//
// Whoever holds the lock must not wait for a thread that needs it:
//   - A backward pass waits for autograd's threads and the user's hooks, so it lends the lock out.
//   - A kernel waits for its OpenMP threads, so their operators go ahead under the kernel's pins.
//   - The holder may need Python's interpreter lock, so a thread gives that up while it waits for this one.

/// Holds the lock while it lives. A thread may take it again, and threads get it in the order that they came.
class EngineLock {
 public:
  enum class For : std::uint8_t {
    /// An operator or a hook, which may run between those of another thread's backward pass.
    kOperator,
    /// A call of an engine, which waits for such a pass to end.
    kCall
  };

  explicit EngineLock(For purpose = For::kOperator);
  EngineLock(const EngineLock&) = delete;
  EngineLock& operator=(const EngineLock&) = delete;
  ~EngineLock();

  /// Whether this is one of the threads over which the holder's kernel has spread its work.
  static bool works_for_holder();
  /// For a user's program. Until then the lock does nothing, so that engines which keep to their own threads
  /// may be different ranks. `device` is the current one under the lock, since a new thread starts on GPU 0.
  static void enable(c10::Device device);
  /// A thread that has to wait does so by passing a function to `wait`, which must call it.
  static void set_waiting(void (*wait)(c10::function_ref<void()>));
  /// For a process that exits. From now on, other threads stop at their next use of a parameter or an engine.
  static void keep_forever();

 private:
  const bool held_;
  c10::OptionalDeviceGuard device_;
};

/// Every call of an engine that may take part in a round holds one.
struct EngineCall : EngineLock {
  EngineCall() : EngineLock(For::kCall) {}
};

/// While it lives, this thread's lock is free for operators, hooks and the calls that hooks make.
class LentEngineLock {
 public:
  LentEngineLock();
  LentEngineLock(const LentEngineLock&) = delete;
  LentEngineLock& operator=(const LentEngineLock&) = delete;
  ~LentEngineLock();

 private:
  int depth_;
};

}  // namespace shardrun::zero
