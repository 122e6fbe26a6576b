#pragma once

#include <cstdint>

namespace at {
class Tensor;
}

namespace shardrun::zero {

class ManagedStorage;

// Note [Raw pointers]
// A kernel that is given a parameter's address reads and writes it outside every operator, where the
// interceptor sees nothing. So asking for the address counts as a use, which pins the parameter until its
// scope ends. The caller numbers the scopes; python/shardrun/pointer_scopes.py says what they are. Below
// stage 3 nothing is evicted, so a use has no scope and lasts until the weights next change.
//
// A write through the address shows only in the values. A use therefore takes a checksum of them, and if that
// differs at its end, the parameter is published whole; see Note [Writes to parameters]. A copy to compare
// with would tell which elements changed, but saving a model asks for the addresses of all its parameters.
//
// An array of NumPy's or DLPack's may outlive any scope, so at stage 3 it is given a copy. That has a
// checksum too, and a changed copy is written back before the parameter's next use.
//
// The caller of these functions holds the EngineLock.

/// Gathers the parameter that the tensor is, or is a view of, and pins it until `scope` ends. It ignores any
/// other tensor. Without `may_write` it takes no checksum.
void use_pointer(const at::Tensor& tensor, std::int64_t scope, bool may_write);
void end_pointer_scope(std::int64_t scope);
/// The size of the parameters that the scope has pinned.
std::int64_t pinned_bytes(std::int64_t scope);

/// Returns the tensor whose memory an array may keep: a copy if the parameter can be evicted, or else the
/// tensor itself.
at::Tensor tensor_for_array(const at::Tensor& tensor);
void write_back_arrays(const ManagedStorage& storage);

/// Publishes what has been written through pointers and arrays so far, and leaves them valid.
void publish_pointer_writes();
void publish_pointer_writes(const ManagedStorage& storage);
/// Publishes likewise, and unpins the parameter whatever scopes are open.
void end_pointer_uses(const ManagedStorage& storage);
/// For a storage that is about to end or to move. It neither publishes nor unpins.
void forget_pointer_uses(const ManagedStorage& storage) noexcept;

}  // namespace shardrun::zero
