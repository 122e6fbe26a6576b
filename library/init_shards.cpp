#include "library/init_shards.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>
#include <vector>

#include <c10/util/ScopeExit.h>

#include "library/init_storage.h"
#include "library/process.h"
#include "runtime/memory/cpu_allocator.h"
#include "runtime/zero/dispatch/engine_lock.h"
#include "runtime/zero/dispatch/interceptor.h"
#include "shardrun/init_shards.h"

namespace shardrun {
namespace library {
namespace {

int open_blocks = 0;

/// All the storages that are sharded before an engine has them; see Note [Shards before an engine].
class InitStore {
 public:
  /// Null unless a block is open or has left shards. Like the process, it is not destroyed at exit.
  static inline InitStore* instance = nullptr;

  bool empty() const { return storages_.empty(); }

  void offer(const c10::Storage& storage, const std::string& label) {
    offered_ = {.storage = storage, .label = label};
    const auto forget = c10::make_scope_exit([this] { offered_ = {}; });
    rounds_.write(kOffer, label);
  }

  /// Every rank calls it, between the same two rounds.
  void free_unused() {
    std::vector<std::int64_t> unused;
    unused.reserve(storages_.size());
    for (const auto& [index, storage] : storages_) unused.push_back(storage.unused() ? 1 : 0);
    process().collectives->all_reduce(std::span(unused), comm::Reduction::kMin);
    auto place = storages_.begin();
    for (const std::int64_t everywhere : unused)
      place = everywhere != 0 ? storages_.erase(place) : std::next(place);
  }

 private:
  /// An offer is posted as the latest of writes, so that it waits for a rank that has writes to make first.
  static constexpr int kOffer = 1 << 24;

  struct Offer {
    c10::Storage storage;
    std::string label;
  };

  void serve_offer() {
    const std::string description =
        offered_.storage ? fmt::format("{} {}", offered_.label, offered_.storage.nbytes()) : "";
    const auto hash = static_cast<std::int64_t>(std::hash<std::string>()(description) >> 1);
    const bool has_unused =
        std::ranges::any_of(storages_, [](const auto& item) { return item.second.unused(); });
    std::array<std::int64_t, 3> least{hash, -hash, has_unused ? 1 : 0};
    process().collectives->all_reduce(std::span(least), comm::Reduction::kMin);
    if (least[2] != 0) free_unused();
    if (least[0] != -least[1] || next_index_ == kOffer) return;
    storages_.try_emplace(next_index_, offered_.storage, offered_.label, rounds_, next_index_);
    ++next_index_;
  }

  zero::Rounds::Services services() {
    zero::Rounds::Services services;
    services.gather = [this](int index) { storages_.at(index).serve_gather(); };
    services.write = [this](int index) {
      index == kOffer ? serve_offer() : storages_.at(index).serve_write();
    };
    return services;
  }

  std::map<int, InitStorage> storages_;
  int next_index_ = 0;
  Offer offered_;
  zero::Rounds::Participant rounds_{*process().rounds, services()};
};

bool can_shard(const at::Tensor& tensor) {
  if (!tensor.has_storage() || tensor.layout() != c10::kStrided ||
      tensor.unsafeGetTensorImpl()->is_python_dispatch() || zero::ManagedStorage::of(tensor) != nullptr) {
    return false;
  }
  const c10::Storage& storage = tensor.storage();
  // numpy() marks a storage so, and its array would be left pointing to freed memory.
  const bool exposed = !storage.resizable() && storage.allocator() != nullptr;
  // An engine keeps integers whole.
  return (tensor.is_floating_point() || tensor.is_complex()) && (tensor.is_cpu() || tensor.is_cuda()) &&
         storage.nbytes() > 0 && !exposed;
}

}  // namespace

void free_unused_init_shards() {
  if (InitStore::instance == nullptr) return;
  process().rounds->barrier(zero::Barrier::kCreate);
  InitStore::instance->free_unused();
  if (InitStore::instance->empty() && open_blocks == 0) delete std::exchange(InitStore::instance, nullptr);
}

}  // namespace library

namespace init_shards {

using library::InitStorage;
using library::InitStore;

void begin() {
  ++library::open_blocks;
  // The shard of a single rank would be the whole.
  if (join().size == 1) return;
  const zero::EngineCall call;
  zero::intercept_this_thread();
  barrier();
  if (InitStore::instance == nullptr) InitStore::instance = new InitStore;
}

void end() { --library::open_blocks; }

bool active() { return library::open_blocks > 0 || InitStore::instance != nullptr; }

void offer(const at::Tensor& tensor, const std::string& label) {
  const zero::EngineLock lock;
  if (InitStore::instance == nullptr || !library::can_shard(tensor)) return;
  // A guard of the user's around an earlier call may have put back the thread's former keys.
  zero::intercept_this_thread();
  InitStore::instance->offer(tensor.storage(), label);
  if (contains(tensor)) zero::intercept_everywhere(tensor);
  // The allocator would keep the tensor's former memory beside the next one's mapped file or gather.
  constexpr std::size_t kLargeBytes = 16 << 20;
  if (tensor.storage().nbytes() >= kLargeBytes) memory::release_cached_memory();
}

bool contains(const at::Tensor& tensor) {
  if (InitStore::instance == nullptr) return false;
  // Another thread's gather replaces the pointer by which the storage is recognised.
  const zero::EngineLock lock;
  return InitStorage::of(tensor) != nullptr;
}

bool is_held(const at::Tensor& tensor) {
  const zero::EngineLock lock;
  const InitStorage* storage = InitStorage::of(tensor);
  return storage != nullptr && storage->held();
}

void keep_whole(const at::Tensor& tensor) {
  const zero::EngineLock lock;
  if (InitStorage* storage = InitStorage::of(tensor)) storage->expose();
}

}  // namespace init_shards
}  // namespace shardrun
