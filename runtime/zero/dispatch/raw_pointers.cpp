#include "runtime/zero/dispatch/raw_pointers.h"

#include <algorithm>
#include <list>
#include <set>
#include <utility>

#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include "runtime/zero/dispatch/managed_storage.h"
#include "runtime/zero/rounds/plain_mode.h"

namespace shardrun::zero {
namespace {

/// Lays the storage's words out as a matrix, and returns the sums of its rows and of its columns, followed by
/// the bytes that are left over. Unlike a hash, operators can compute that on any device.
at::Tensor checksum_of(c10::StorageImpl& storage) {
  // With an even width, flipping every sign would leave a row's sum as it was.
  constexpr std::int64_t kWidth = 1021;
  const PlainMode plain;
  const at::Tensor bytes = at::empty({0}, at::TensorOptions(at::kByte).device(storage.device()))
                               .set_(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage));
  const std::int64_t rows = bytes.numel() / (4 * kWidth);
  if (rows == 0) return bytes.clone();
  const at::Tensor words = bytes.slice(0, 0, rows * 4 * kWidth).view(at::kInt).view({rows, kWidth});
  const auto sums = [&](std::int64_t along) { return words.sum(along, false, at::kInt).view(at::kByte); };
  return at::cat({sums(0), sums(1), bytes.slice(0, rows * 4 * kWidth)});
}

/// Tells when a storage's bytes have changed. The storage must outlive it.
class ChangeDetector {
 public:
  void start(c10::StorageImpl& storage) {
    if (storage_ != nullptr) return;
    checksum_ = checksum_of(storage);
    storage_ = &storage;
  }

  /// Whether they have since start() or the last call. On a GPU, this waits for the stream.
  bool take_change() {
    if (storage_ == nullptr) return false;
    const PlainMode plain;
    const at::Tensor before = std::exchange(checksum_, checksum_of(*storage_));
    return !before.equal(checksum_);
  }

 private:
  c10::StorageImpl* storage_ = nullptr;
  at::Tensor checksum_;
};

struct PointerUse {
  ManagedStorage* managed;
  std::int64_t bytes;
  /// The scopes that need the parameter. It is pinned once if there are any.
  std::set<std::int64_t> scopes;
  ChangeDetector detector;

  void publish() {
    if (detector.take_change()) managed->publish_whole();
  }
};

struct ArrayCopy {
  ManagedStorage* managed;
  at::Tensor source;
  at::Tensor copy;
  ChangeDetector detector;

  bool abandoned() const { return copy.storage().use_count() == 1; }

  void write_back() {
    if (!detector.take_change()) return;
    const PlainMode plain;
    managed->pin(ManagedStorage::Use::kWrite);
    const auto unpin = c10::make_scope_exit([this] { managed->unpin(); });
    const bool tracked = managed->begin_write();
    auto cancel = c10::make_scope_exit([&] {
      if (tracked) managed->end_write(/*succeeded=*/false);
    });
    source.copy_(copy);
    cancel.release();
    if (!tracked) return;
    managed->end_write(/*succeeded=*/true);
    managed->publish();
  }
};

/// The lists are in the order of the program, so that ranks publish the same writes together.
struct RawUses {
  std::list<PointerUse> pointers;
  std::list<ArrayCopy> arrays;
};

/// It is never destroyed, since an engine may end during the process's exit.
RawUses& raw_uses() {
  static auto* const uses = new RawUses;
  return *uses;
}

/// Moves the selected elements to a list of their own, so that working on them cannot find them again.
template <typename T, typename Select>
std::list<T> take_out(std::list<T>& all, const Select& select) {
  std::list<T> taken;
  for (auto next = all.begin(); next != all.end();) {
    const auto element = next++;
    if (select(*element)) taken.splice(taken.end(), all, element);
  }
  return taken;
}

template <typename Select>
void write_back_arrays_if(const Select& select) {
  std::list<ArrayCopy>& all = raw_uses().arrays;
  if (all.empty()) return;
  std::list<ArrayCopy> taken = take_out(all, select);
  for (ArrayCopy& array : taken) array.write_back();
  taken.remove_if([](const ArrayCopy& array) { return array.abandoned(); });
  all.splice(all.end(), taken);
}

template <typename Select>
void end_uses_if(const Select& select) {
  std::list<PointerUse> ended = take_out(raw_uses().pointers, select);
  const auto unpin = c10::make_scope_exit([&] {
    for (const PointerUse& use : ended) {
      if (!use.scopes.empty()) use.managed->unpin();
    }
  });
  for (PointerUse& use : ended) use.publish();
}

auto belongs_to(const ManagedStorage& storage) {
  return [&storage](const auto& use) { return use.managed == &storage; };
}

}  // namespace

void use_pointer(const at::Tensor& tensor, std::int64_t scope, bool may_write) {
  ManagedStorage* managed = ManagedStorage::of(tensor);
  if (managed == nullptr || !managed->tracks_pointers()) return;
  const bool evictable = managed->evictable();
  if (!evictable && !may_write) return;

  std::list<PointerUse>& all = raw_uses().pointers;
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  auto use = std::ranges::find_if(all, belongs_to(*managed));
  // Pinning also makes the current stream wait for the gather, so a second use pins too.
  if (evictable) managed->pin(ManagedStorage::Use::kRead);
  if (use == all.end()) {
    use = all.insert(all.end(), {.managed = managed, .bytes = static_cast<std::int64_t>(storage.nbytes())});
  } else if (evictable) {
    managed->unpin();
  }
  if (evictable) use->scopes.insert(scope);
  if (may_write) use->detector.start(storage);
}

void end_pointer_scope(std::int64_t scope) {
  for (PointerUse& use : raw_uses().pointers) {
    if (use.scopes.size() > 1) use.scopes.erase(scope);
  }
  end_uses_if([scope](const PointerUse& use) { return use.scopes.contains(scope); });
}

std::int64_t pinned_bytes(std::int64_t scope) {
  std::int64_t bytes = 0;
  for (const PointerUse& use : raw_uses().pointers) bytes += use.scopes.contains(scope) ? use.bytes : 0;
  return bytes;
}

at::Tensor tensor_for_array(const at::Tensor& tensor) {
  ManagedStorage* managed = ManagedStorage::of(tensor);
  if (!managed->evictable()) {
    managed->expose();
    use_pointer(tensor, /*scope=*/0, /*may_write=*/true);
    return tensor;
  }
  if (!managed->tracks_pointers()) return tensor.clone();
  write_back_arrays_if([](const ArrayCopy& array) { return array.abandoned(); });
  at::Tensor copy = tensor.clone();
  ArrayCopy array{.managed = managed, .source = tensor.variable_data(), .copy = copy.variable_data()};
  array.detector.start(*copy.storage().unsafeGetStorageImpl());
  raw_uses().arrays.push_back(std::move(array));
  return copy;
}

void write_back_arrays(const ManagedStorage& storage) { write_back_arrays_if(belongs_to(storage)); }

void publish_pointer_writes() {
  write_back_arrays_if([](const ArrayCopy&) { return true; });
  for (PointerUse& use : raw_uses().pointers) use.publish();
}

void publish_pointer_writes(const ManagedStorage& storage) {
  write_back_arrays(storage);
  std::list<PointerUse>& all = raw_uses().pointers;
  if (const auto use = std::ranges::find_if(all, belongs_to(storage)); use != all.end()) use->publish();
}

void end_pointer_uses(const ManagedStorage& storage) {
  write_back_arrays(storage);
  end_uses_if(belongs_to(storage));
  forget_pointer_uses(storage);
}

void forget_pointer_uses(const ManagedStorage& storage) noexcept {
  raw_uses().pointers.remove_if(belongs_to(storage));
  raw_uses().arrays.remove_if(belongs_to(storage));
}

}  // namespace shardrun::zero
