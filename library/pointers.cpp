#include <list>

#include "runtime/zero/dispatch/derived_weights.h"
#include "runtime/zero/dispatch/engine_lock.h"
#include "runtime/zero/dispatch/managed_storage.h"
#include "runtime/zero/dispatch/raw_pointers.h"
#include "shardrun/binding.h"

namespace shardrun {
namespace {

thread_local std::list<zero::EngineLock> kernel_turns;

}  // namespace

bool Pointers::is_managed(const at::Tensor& tensor) {
  const zero::ManagedStorage* managed = zero::ManagedStorage::of(tensor);
  return managed != nullptr && managed->tracks_pointers();
}

void Pointers::use(const at::Tensor& tensor, std::int64_t scope, bool may_write) {
  const zero::EngineLock lock;
  zero::use_pointer(tensor, scope, may_write);
}

void Pointers::end_scope(std::int64_t scope) {
  const zero::EngineLock lock;
  zero::end_pointer_scope(scope);
}

std::int64_t Pointers::pinned_bytes(std::int64_t scope) {
  const zero::EngineLock lock;
  return zero::pinned_bytes(scope);
}

void Pointers::begin_turn() { kernel_turns.emplace_back(); }
void Pointers::end_turn() { kernel_turns.pop_back(); }

void Pointers::trace_as(const at::Tensor& original, const at::Tensor& stand_in) {
  zero::inherit_weight_type(original, stand_in);
}

}  // namespace shardrun
