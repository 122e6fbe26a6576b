#pragma once

#include <cstdint>
#include <span>

#include <c10/core/Allocator.h>

namespace at {
class Tensor;
}

namespace shardrun::zero {

/// Cheaper ways to a parameter and its gradient than operators and autograd, for the engine's thread and its
/// backward passes. Any may be refused, and the caller then takes the usual way.
class DirectAccess {
 public:
  /// Null for a tensor that is not an engine's parameter.
  static DirectAccess* to(const at::Tensor& parameter);

  /// Whether it is an embedding whose rows may be worth moving alone.
  virtual bool has_rows() const = 0;
  /// A matrix of these distinct rows, or undefined. It serves rounds.
  virtual at::Tensor fetch_rows(std::span<const std::int64_t> rows) = 0;
  /// Takes a gradient that is zero outside these distinct rows, in place of autograd.
  virtual bool add_gradient_rows(std::span<const std::int64_t> rows, const at::Tensor& values) = 0;
  /// Memory of the parameter's shape, or undefined. A gradient that is computed there, and then given to
  /// autograd, is not copied again.
  virtual at::Tensor gradient_place() = 0;

 protected:
  ~DirectAccess() = default;
};

/// What stands behind the storage of a parameter, and so of its views and of autograd's saved tensors.
class ManagedStorage {
 public:
  enum class Use { kView, kRead, kWrite };

  /// Null for any other tensor.
  static ManagedStorage* of(const at::Tensor& tensor);

  /// Before an operator: the storage must have its bytes until the matching unpin().
  virtual void pin(Use use) = 0;
  virtual void unpin() noexcept = 0;

  /// In place of pin(), on a thread that cannot serve rounds. Throws if the use is not safe there.
  virtual void check_from_other_thread(Use use) const = 0;

  /// Around an operator that writes, inside its pins. False: there is nothing to follow, and so no end.
  virtual bool begin_write() = 0;
  virtual void end_write(bool succeeded) = 0;
  /// Gives the other ranks what end_write() found. It serves rounds.
  virtual void publish() = 0;

  /// Whether the bytes may go once no operator has them pinned.
  virtual bool evictable() const = 0;
  /// Says that somebody is about to keep a pointer to the bytes.
  virtual void expose() = 0;

  /// Null unless the tensor is the parameter itself, and as the engine left it.
  virtual DirectAccess* direct_access(const at::Tensor& tensor) = 0;

  /// What to put in the storage, with `data` null while it is released. This object must outlive it.
  c10::DataPtr data_ptr(void* data, c10::Device device);

 protected:
  ~ManagedStorage() = default;
};

}  // namespace shardrun::zero
