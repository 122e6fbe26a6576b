#pragma once

#include "shardrun/engine.h"

namespace shardrun {

/// For a binding to another language, which has state of its own to save and restore. These are the parts of
/// Engine::step() and Engine::steps(), so that it can act between them. A C++ program needs none of them.
struct Binding {
  /// step() up to and with the update. If it gives a result, end_step() must follow.
  static std::optional<StepResult> update(Engine& engine);
  /// Together. Makes the save that is wanted, if any, with what `source` gives. Returns whether the process
  /// should now exit with kStoppedExitCode.
  static bool end_step(Engine& engine, const std::function<SaveOptions()>& source);
  /// The program has state of its own. If that is `registered`, end_step()'s source has it.
  static void declare_state(Engine& engine, bool registered);

  /// What steps() would load before it answers. It is given only once, and only `before_first_batch`.
  static std::optional<std::filesystem::path> recovery_point(const Engine& engine, bool before_first_batch);
  static std::int64_t steps(const Engine& engine);

  /// The store of the job that `shardrun run` has started, for torch.distributed. Null in any other process.
  static c10::intrusive_ptr<c10d::Store> job_store();
};

/// For a binding whose programs give the addresses of parameters to kernels. It numbers the scopes itself.
struct Pointers {
  /// Whether the tensor is an engine's parameter, or a view of one.
  static bool is_managed(const at::Tensor& tensor);
  /// Keeps such a tensor's address valid until `scope` ends or the weights change. With `may_write`, what is
  /// written there meanwhile is kept.
  static void use(const at::Tensor& tensor, std::int64_t scope, bool may_write);
  static void end_scope(std::int64_t scope);
  /// The size of the parameters that are gathered for the scope.
  static std::int64_t pinned_bytes(std::int64_t scope);
  /// Between these calls, which nest, other threads wait as they do for an operator on a parameter.
  static void begin_turn();
  static void end_turn();
};

}  // namespace shardrun
