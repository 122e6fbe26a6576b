#pragma once

#include <cstdint>
#include <span>

#include <c10/core/Allocator.h>

namespace at {
class Tensor;
}

namespace shardrun::zero {

// Note [Demand paging]
// A parameter keeps its shape and its storage for life. Evicting it at stage 3 only empties that storage,
// which its views and autograd's saved tensors share, so all of them work again once it is gathered. The
// interceptor pins each parameter among an operator's arguments: pinning gathers it if need be, and keeps it
// until the operator returns. Backward operators and recomputation are intercepted too, so the engine needs
// no hooks on modules. Outside an operator, an evicted parameter's pointer throws (pointer_guard.h), unless
// it is pinned as Note [Raw pointers] says.

/// Lets a layer exchange data with the engine more cheaply than through operators and autograd. Where
/// other threads may use the engine, call it under an EngineLock. The engine may decline any call, and the
/// caller then falls back on ordinary operators.
class DirectAccess {
 public:
  /// Returns null for a tensor that is not an engine's parameter.
  static DirectAccess* to(const at::Tensor& parameter);

  /// Whether the parameter's rows can move on their own; see Note [Embeddings by row].
  virtual bool has_rows() const = 0;
  /// Gathers only these distinct rows, as a matrix. The result is undefined if the engine declines.
  virtual at::Tensor fetch_rows(std::span<const std::int64_t> rows) = 0;
  /// Gives the engine a gradient that is zero outside these distinct rows. If it returns true, the caller
  /// must not give that gradient to autograd too.
  virtual bool add_gradient_rows(std::span<const std::int64_t> rows, const at::Tensor& values) = 0;
  /// Returns where the parameter's gradient may be computed directly, or an undefined tensor if there is no
  /// such place. A gradient that is computed there and then returned to autograd is not copied again.
  virtual at::Tensor gradient_buffer() = 0;

 protected:
  ~DirectAccess() = default;
};

/// What the interceptor knows of a parameter's storage; see Note [Demand paging]. ParameterStorage implements
/// it.
class ManagedStorage {
 public:
  enum class Use { kView, kRead, kWrite };

  /// Returns null unless the tensor is a parameter or shares a parameter's storage.
  static ManagedStorage* of(const at::Tensor& tensor);

  /// Called before an operator. The storage then has its values until the matching unpin().
  virtual void pin(Use use) = 0;
  virtual void unpin() noexcept = 0;

  /// Called around an operator that writes, while it is pinned; see Note [Writes to parameters]. If
  /// begin_write() returns false, the write is tracked already and end_write() must not follow.
  virtual bool begin_write() = 0;
  virtual void end_write(bool succeeded) = 0;
  /// Sends the changed elements to their owners, and blocks until a round has served that.
  virtual void publish() = 0;
  /// Whether it follows Note [Raw pointers]. If so, publish_whole() publishes every element, after a write
  /// that nothing tracked.
  virtual bool tracks_pointers() const { return false; }
  virtual void publish_whole() {}

  /// Whether there is a master that is more precise than the values. If so, an operator may write to a flat
  /// copy from read_master() instead, and hand that to write_master(); see Note [Masters under writes].
  virtual bool has_master() const { return false; }
  virtual at::Tensor read_master();
  /// `before` is what read_master() gave. `copied` says that the new values owe nothing to the old.
  virtual void write_master(const at::Tensor& /*before*/, const at::Tensor& /*after*/, bool /*copied*/) {}

  /// Whether the values may be evicted once no operator has them pinned.
  virtual bool evictable() const = 0;
  /// Says that the user is about to keep a raw pointer to the values, as numpy() does.
  virtual void expose() = 0;

  /// Returns null for a view, and for a parameter that the user has reshaped or is holding.
  virtual DirectAccess* direct_access(const at::Tensor& tensor) = 0;

  /// Makes the pointer by which of() recognises the storage. `data` is null while the values are evicted.
  /// This object must outlive the pointer.
  c10::DataPtr data_ptr(void* data, c10::Device device);

 protected:
  ~ManagedStorage() = default;
};

}  // namespace shardrun::zero
