#include "library/init_storage.h"

#include <array>
#include <utility>

#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include "library/process.h"
#include "runtime/zero/dispatch/pointer_guard.h"
#include "runtime/zero/rounds/plain_mode.h"

namespace shardrun::library {

InitStorage* InitStorage::of(const at::Tensor& tensor) {
  return tensor.defined() ? dynamic_cast<InitStorage*>(ManagedStorage::of(tensor)) : nullptr;
}

InitStorage::InitStorage(const c10::Storage& storage, std::string label, zero::Rounds::Participant& rounds,
                         int index)
    : storage_(storage.getWeakStorageImpl()),
      device_(storage.device()),
      label_(std::move(label)),
      rounds_(rounds),
      index_(index),
      shard_(static_cast<std::int64_t>(storage.nbytes())) {
  shard_.scatter(at::empty({0}, at::TensorOptions(at::kByte).device(device_)).set_(storage), /*root=*/0);
  storage.unsafeGetStorageImpl()->set_resizable(false);
  zero::set_access_message(storage, access_message());
  point_storage();
}

void InitStorage::pin(Use use) {
  // The storage keeps its size while it is evicted, and a view needs no more than that.
  if (use != Use::kView) make_whole();
  ++pins_;
}

void InitStorage::unpin() noexcept {
  --pins_;
  evict_if_idle();
}

bool InitStorage::begin_write() { return holds_ == 0 && !std::exchange(writing_, true); }

void InitStorage::end_write(bool /*succeeded*/) { writing_ = false; }

void InitStorage::publish() {
  if (claim_ == Claim::kNone) claim_ = Claim::kWriter;
  const auto served = c10::make_scope_exit([this] { claim_ = Claim::kNone; });
  rounds_.write(index_, label_);
}

void InitStorage::expose() {
  make_whole();
  exposed_ = true;
}

void InitStorage::hold() {
  make_whole();
  ++holds_;
}

void InitStorage::release(bool keep_changes, std::optional<int> modifier_rank) {
  const auto evict = c10::make_scope_exit([this] { evict_if_idle(); });
  if (--holds_ > 0 && !modifier_rank) return;
  if (!keep_changes) return;
  if (modifier_rank == join().rank) claim_ = Claim::kModifier;
  publish();
}

at::Tensor InitStorage::values_of(const at::Tensor& tensor) {
  const zero::PlainMode plain;
  make_whole();
  const auto evict = c10::make_scope_exit([this] { evict_if_idle(); });
  return at::empty({0}, tensor.options())
      .set_(whole_.storage(), tensor.storage_offset(), tensor.sizes(), tensor.strides());
}

void InitStorage::serve_gather() { shard_.gather(incoming_); }

void InitStorage::serve_write() {
  const std::int64_t rank = join().rank;
  const std::int64_t nobody = join().size;
  const auto rank_if = [&](bool condition) { return condition ? rank : nobody; };
  // A copy that outlives this write must follow it.
  const bool keeps_copy = exposed_ || (holds_ > 0 && claim_ != Claim::kNone);
  std::array lowest{rank_if(claim_ == Claim::kModifier), rank_if(claim_ == Claim::kWriter),
                    rank_if(!unused()), rank_if(keeps_copy)};
  process().collectives->all_reduce(std::span(lowest), comm::Reduction::kMin);
  const auto [modifier, writer, user, keeper] = lowest;
  if (modifier == nobody && writer != user) return;
  const bool differed = shard_.scatter(whole_, static_cast<int>(modifier == nobody ? writer : modifier));
  if (differed && keeper != nobody) shard_.gather(keeps_copy ? whole_ : at::Tensor());
}

void InitStorage::make_whole() {
  if (whole_.defined()) return;
  const zero::PlainMode plain;
  incoming_ = allocate_bytes(shard_.total(), device_);
  const auto forget = c10::make_scope_exit([this] { incoming_.reset(); });
  rounds_.gather(index_, label_);
  whole_ = incoming_;
  point_storage();
}

void InitStorage::evict_if_idle() noexcept {
  if (pins_ > 0 || !evictable() || !whole_.defined()) return;
  whole_.reset();
  point_storage();
}

void InitStorage::point_storage() noexcept {
  const c10::Storage storage(storage_.lock());
  if (!storage) return;
  storage.set_data_ptr_noswap(data_ptr(whole_.defined() ? whole_.data_ptr() : nullptr, device_));
  zero::forbid_access(storage, !whole_.defined());
}

std::string InitStorage::access_message() const {
  return fmt::format(
      "zero.Init has sharded the parameter {}, so it has values only inside PyTorch's operators. "
      "Use a clone() of it, or GatheredParameters",
      label_);
}

}  // namespace shardrun::library
