#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace shardrun::zero {

/// What stands behind a storage whose bytes come and go.
class Page {
 public:
  enum class Use { kView, kRead, kWrite };

  /// Before an operator: the storage must have its bytes until the matching unpin().
  virtual void pin(Use use, const char* operator_name) = 0;
  virtual void unpin() noexcept = 0;

  /// What to put in the storage, with `data` null while it is released. The page must outlive it.
  c10::DataPtr data_ptr(void* data, c10::Device device);

 protected:
  ~Page() = default;
};

/// While one exists, every operator that this thread or its backward passes run pins the pages behind
/// its arguments. Views and autograd's saved tensors share the storage, so they are covered too.
class Interceptor {
 public:
  Interceptor();

 private:
  c10::impl::IncludeDispatchKeyGuard guard_;
};

}  // namespace shardrun::zero
