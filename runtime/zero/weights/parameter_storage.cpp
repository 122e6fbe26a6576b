#include "runtime/zero/weights/parameter_storage.h"

#include <ATen/ops/where.h>
#include <c10/util/ScopeExit.h>

#include "runtime/base/error.h"
#include "runtime/zero/dispatch/pointer_guard.h"
#include "runtime/zero/dispatch/raw_pointers.h"
#include "runtime/zero/rounds/plain_mode.h"

namespace shardrun::zero {

ParameterStorage::ParameterStorage(Context& context, int index, const std::unique_ptr<Weights>& weights,
                                   DirectAccess& access, std::function<at::Tensor()> gather_master)
    : context_(context),
      index_(index),
      parameter_(context.parameters[index]),
      weights_(weights),
      access_(access),
      gather_master_(std::move(gather_master)),
      anchor_(parameter_.tensor.variable_data()) {
  anchor_.storage().unsafeGetStorageImpl()->set_resizable(false);
  set_access_message(anchor_.storage(), access_message());
  point_to(nullptr);
}

ParameterStorage::~ParameterStorage() {
  forget_pointer_uses(*this);
  if (handed_over_) return;
  set_access_message(anchor_.storage(),
                     fmt::format("the parameter {} lost its values when its engine ended", parameter_.name));
  set_storage(c10::DataPtr(nullptr, anchor_.device()));
}

void ParameterStorage::pin(Use use) {
  use == Use::kWrite ? publish_pointer_writes(*this) : write_back_arrays(*this);
  if (holds_ == 0) weights_->pin(index_, use);
}

void ParameterStorage::unpin() noexcept {
  if (holds_ == 0) weights_->unpin(index_);
}

bool ParameterStorage::begin_write() {
  if (holds_ > 0 || before_.defined()) return false;
  const PlainMode plain;
  // Below stage 3 the operator may write straight to the state that a checkpoint is being written from.
  context_.release_state();
  before_ = weights_->local(index_).clone();
  return true;
}

void ParameterStorage::end_write(bool succeeded) {
  const at::Tensor before = std::exchange(before_, {});
  if (!succeeded) return;
  const PlainMode plain;
  change_ = difference(before, weights_->local(index_).clone());
}

void ParameterStorage::publish() {
  if (change_.values.defined()) context_.rounds.write(index_, parameter_.name);
}

void ParameterStorage::publish_whole() {
  if (holds_ > 0) return;
  const PlainMode plain;
  const at::Tensor values = copy();
  change_ = difference(values.view(at::kByte).bitwise_not().view(values.scalar_type()), values);
  publish();
}

at::Tensor ParameterStorage::read_master() {
  publish_pointer_writes(*this);
  const PlainMode plain;
  at::Tensor master = held_master_.defined() ? held_master_.to(anchor_.device()) : gather_master_();
  if (holds_ == 0) return master;
  // A raw pointer may have changed the held copy.
  return at::where(master.to(held_.dtype()).eq(held_), master, held_.to(at::kFloat));
}

void ParameterStorage::write_master(const at::Tensor& before, const at::Tensor& after, bool copied) {
  {
    const PlainMode plain;
    if (holds_ > 0) {
      held_.copy_(after);
      held_master_ = after.cpu();
      held_master_copied_ = copied;
      return;
    }
    change_ = change_of_master(before, after, copied);
  }
  publish();
}

Change ParameterStorage::change_of_master(const at::Tensor& before, const at::Tensor& after,
                                          bool copied) const {
  Change change = difference(before, after);
  if (!copied || anchor_.element_size() != 2) return change;
  const bool precise = after.to(anchor_.dtype()).ne(after).logical_and(change.mask).any().item<bool>();
  change.kind = precise ? Change::Kind::kCopied : Change::Kind::kRounded;
  return change;
}

DirectAccess* ParameterStorage::direct_access(const at::Tensor& tensor) {
  const bool itself = tensor.is_same(parameter_.tensor) && tensor.sizes() == anchor_.sizes() &&
                      tensor.dtype() == anchor_.dtype() && tensor.is_contiguous();
  return itself && holds_ == 0 ? &access_ : nullptr;
}

void ParameterStorage::point_to(void* data) noexcept {
  data_ = data;
  if (holds_ == 0 && !handed_over_) set_storage(data_ptr(data, anchor_.device()));
}

void ParameterStorage::hand_over(const at::Tensor& values) {
  if (handed_over_) return;
  const at::Tensor& kept = holds_ > 0 ? held_ : values;
  handed_over_ = true;
  set_storage({kept.data_ptr(), new at::Tensor(kept),
               [](void* tensor) { delete static_cast<at::Tensor*>(tensor); }, anchor_.device()});
}

at::Tensor ParameterStorage::copy() {
  const PlainMode plain;
  weights_->pin(index_, Use::kRead);
  const auto unpin = c10::make_scope_exit([this] { weights_->unpin(index_); });
  return weights_->local(index_).clone();
}

void ParameterStorage::hold() {
  if (holds_ == 0) {
    end_pointer_uses(*this);
    const PlainMode plain;
    held_ = exposed_ ? held_.copy_(copy()) : copy();
    held_digest_ = digest(held_);
    set_storage(data_ptr(held_.data_ptr(), anchor_.device()));
  }
  ++holds_;
}

void ParameterStorage::release(bool keep_changes) {
  const PlainMode plain;
  const at::Tensor master =
      holds_ == 1 && keep_changes && held_master_.defined() ? read_master() : at::Tensor();
  if (--holds_ > 0) return;
  forget_pointer_uses(*this);
  held_master_.reset();
  // An array that points into the copy may outlive the hold, so an exposed one stays.
  const at::Tensor held = exposed_ ? held_ : std::exchange(held_, {});
  point_to(data_);
  if (master.defined()) {
    change_ = change_of_master(gather_master_(), master, held_master_copied_);
  } else if (keep_changes && digest(held) != held_digest_) {
    change_ = difference(copy(), held);
  }
}

void ParameterStorage::check_not_held() const {
  if (holds_ == 0) return;
  throw Error("the parameter {} is still in a GatheredParameters scope; end that first", parameter_.name);
}

void ParameterStorage::reclaim(bool always) {
  always ? end_pointer_uses(*this) : publish_pointer_writes(*this);
  const at::Tensor& tensor = parameter_.tensor;
  if (reshaped() || tensor.is_complex() != anchor_.is_complex() || tensor.device() != anchor_.device()) {
    throw Error(
        "the parameter {} changed its shape, type or device after the engine was made; do that before",
        parameter_.name);
  }
  // is_alias_of() would look at the data, which may be released.
  const bool same = tensor.storage().unsafeGetStorageImpl() == anchor_.storage().unsafeGetStorageImpl();
  if (same && tensor.is_contiguous() && tensor.dtype() == anchor_.dtype()) return;
  if (ManagedStorage::of(tensor) != nullptr) {
    throw Error("the parameter {} became a view of a parameter after the engine was made; tie weights before",
                parameter_.name);
  }
  if (!always && anchor_.storage().use_count() > 1) {
    throw Error(
        "the parameter {} was given another storage while its own is kept elsewhere; swap values "
        "with clone() and copy_()",
        parameter_.name);
  }
  {
    const PlainMode plain;
    const at::Tensor values = flat_parts(tensor.variable_data()).to(at::kFloat, false, /*copy=*/true);
    change_ = change_of_master(has_master() ? gather_master_() : copy(), values, /*copied=*/true);
    tensor.set_data(anchor_);
  }
  publish();
}

std::string ParameterStorage::access_message() const {
  return fmt::format(
      "the parameter {} is sharded, and has values only inside PyTorch's operators. Use a clone() of it, or "
      "GatheredParameters, or for an extension's function call the parameter's data_ptr() in Python first",
      parameter_.name);
}

void ParameterStorage::set_storage(c10::DataPtr data) noexcept {
  const c10::Storage& storage = anchor_.storage();
  const bool present = data.get() != nullptr;
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(present ? anchor_.nbytes() : 0);
  forbid_access(storage, !present && anchor_.numel() > 0);
}

}  // namespace shardrun::zero
