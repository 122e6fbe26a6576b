#pragma once

#include <c10/core/Allocator.h>

namespace at {
class Tensor;
}

namespace shardrun::zero {

/// What stands behind the storage of a parameter, and so of its views and of autograd's saved tensors.
class Page {
 public:
  enum class Use { kView, kRead, kWrite };

  /// Null for any other tensor.
  static Page* behind(const at::Tensor& tensor);

  /// Before an operator: the storage must have its bytes until the matching unpin().
  virtual void pin(Use use) = 0;
  virtual void unpin() noexcept = 0;

  /// In place of pin(), on a thread that cannot serve rounds. Throws if the use is not safe there.
  virtual void check_bystander(Use use) const = 0;

  /// Around an operator that writes, inside its pins. False: there is nothing to follow, and so no end.
  virtual bool begin_write() = 0;
  virtual void end_write(bool succeeded) = 0;
  /// Gives the other ranks what end_write() found. It serves rounds.
  virtual void publish() = 0;

  /// Whether the bytes may go once no operator has them pinned.
  virtual bool fleeting() const = 0;
  /// Says that somebody is about to keep a pointer to the bytes.
  virtual void expose() = 0;

  /// What to put in the storage, with `data` null while it is released. The page must outlive it.
  c10::DataPtr data_ptr(void* data, c10::Device device);

 protected:
  ~Page() = default;
};

/// From now on, every operator that this thread or its backward passes run pins the pages behind its
/// arguments.
void intercept_this_thread();

/// For any other thread: from now on its operators throw where a page could go while they read it, or where
/// their write would be lost.
void check_this_thread();

}  // namespace shardrun::zero
