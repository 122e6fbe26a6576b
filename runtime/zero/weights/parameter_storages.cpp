#include "runtime/zero/weights/parameter_storages.h"

#include <utility>

#include <c10/util/ScopeExit.h>

#include "runtime/base/error.h"
#include "runtime/zero/dispatch/pointer_guard.h"
#include "runtime/zero/rounds/plain_mode.h"

namespace shardrun::zero {

class ParameterStorages::Storage final : public ManagedStorage {
 public:
  Storage(ParameterStorages& owner, int index)
      : owner_(owner),
        index_(index),
        parameter_(owner.context_.parameters[index]),
        anchor_(parameter_.tensor.variable_data()) {
    anchor_.storage().unsafeGetStorageImpl()->set_resizable(false);
    set_access_message(anchor_.storage(), access_message());
    point(nullptr);
  }

  ~Storage() {
    if (handed_over_) return;
    set_access_message(
        anchor_.storage(),
        fmt::format("the parameter {} lost its values when its engine ended", parameter_.name));
    set_storage(c10::DataPtr(nullptr, anchor_.device()));
  }

  void pin(Use use) override {
    if (holds_ == 0) weights().pin(index_, use);
  }
  void unpin() noexcept override {
    if (holds_ == 0) weights().unpin(index_);
  }

  void check_from_other_thread(Use use) const override {
    if (evictable()) throw Error("{}", access_message());
    if (holds_ > 0 || use != Use::kWrite) return;
    throw Error("a write to the parameter {} would be lost; make it on the thread that made the engine",
                parameter_.name);
  }

  bool begin_write() override {
    if (holds_ > 0 || before_.defined()) return false;
    const PlainMode plain;
    before_ = weights().local(index_).clone();
    return true;
  }

  void end_write(bool succeeded) override {
    const at::Tensor before = std::exchange(before_, {});
    if (!succeeded) return;
    const PlainMode plain;
    change_ = difference(before, weights().local(index_).clone());
  }

  void publish() override {
    if (change_.values.defined()) owner_.context_.rounds.write(index_, parameter_.name);
  }

  bool evictable() const override { return holds_ == 0 && weights().on_demand(); }
  void expose() override { exposed_ = exposed_ || holds_ > 0; }

  DirectAccess* direct_access(const at::Tensor& tensor) override {
    const bool itself = tensor.is_same(parameter_.tensor) && tensor.sizes() == anchor_.sizes() &&
                        tensor.dtype() == anchor_.dtype() && tensor.is_contiguous();
    return itself && holds_ == 0 ? access_ : nullptr;
  }
  void offer(DirectAccess& access) { access_ = &access; }

  void point(void* data) noexcept {
    data_ = data;
    if (holds_ == 0 && !handed_over_) set_storage(data_ptr(data, anchor_.device()));
  }

  void hand_over(const at::Tensor& values) {
    const at::Tensor& kept = holds_ > 0 ? held_ : values;
    handed_over_ = true;
    set_storage({kept.data_ptr(), new at::Tensor(kept),
                 [](void* tensor) { delete static_cast<at::Tensor*>(tensor); }, anchor_.device()});
  }

  at::Tensor copy() {
    const PlainMode plain;
    weights().pin(index_, Use::kRead);
    const auto unpin = c10::make_scope_exit([this] { weights().unpin(index_); });
    return weights().local(index_).clone();
  }

  void hold() {
    if (holds_ == 0) {
      const PlainMode plain;
      held_ = exposed_ ? held_.copy_(copy()) : copy();
      held_digest_ = digest(held_);
      set_storage(data_ptr(held_.data_ptr(), anchor_.device()));
    }
    ++holds_;
  }

  void release(bool keep_changes) {
    if (--holds_ > 0) return;
    const PlainMode plain;
    // An array that points into the copy may outlive the hold, so an exposed one stays.
    const at::Tensor held = exposed_ ? held_ : std::exchange(held_, {});
    point(data_);
    if (keep_changes && digest(held) != held_digest_) change_ = difference(copy(), held);
  }

  bool held() const { return holds_ > 0; }
  Change take_change() { return std::exchange(change_, {}); }

  void reclaim(bool always) {
    const at::Tensor& tensor = parameter_.tensor;
    if (tensor.sizes() != anchor_.sizes() || tensor.dtype() != anchor_.dtype() ||
        tensor.device() != anchor_.device()) {
      throw Error(
          "the parameter {} changed its shape, type or device after the engine was made; do that before",
          parameter_.name);
    }
    // is_alias_of() would look at the data, which may be released.
    const bool same = tensor.storage().unsafeGetStorageImpl() == anchor_.storage().unsafeGetStorageImpl();
    if (same && tensor.is_contiguous()) return;
    if (ManagedStorage::of(tensor) != nullptr) {
      throw Error(
          "the parameter {} became a view of a parameter after the engine was made; tie weights before",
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
      change_ = difference(copy(), tensor.variable_data().flatten().clone());
      tensor.set_data(anchor_);
    }
    publish();
  }

 private:
  Weights& weights() const { return *owner_.weights_; }

  std::string access_message() const {
    return fmt::format(
        "the parameter {} is sharded, and has values only inside PyTorch's operators on the thread that made "
        "the engine. Use a clone() of it, or GatheredParameters",
        parameter_.name);
  }

  void set_storage(c10::DataPtr data) noexcept {
    const c10::Storage& storage = anchor_.storage();
    const bool present = data.get() != nullptr;
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(present ? anchor_.nbytes() : 0);
    forbid_access(storage, !present && anchor_.numel() > 0);
  }

  ParameterStorages& owner_;
  const int index_;
  const Parameter& parameter_;
  /// The parameter as it was given, whatever the user has since done to it.
  const at::Tensor anchor_;
  DirectAccess* access_ = nullptr;
  void* data_ = nullptr;
  bool handed_over_ = false;

  /// While an operator writes.
  at::Tensor before_;
  Change change_;

  int holds_ = 0;
  at::Tensor held_;
  std::int64_t held_digest_ = 0;
  bool exposed_ = false;
};

ParameterStorages::ParameterStorages(Context& context) : context_(context) {
  for (int i = 0; i < std::ssize(context.parameters); ++i) {
    storages_.push_back(std::make_unique<Storage>(*this, i));
  }
}

ParameterStorages::~ParameterStorages() = default;

void ParameterStorages::offer(int parameter, DirectAccess& access) { storages_[parameter]->offer(access); }

void ParameterStorages::point(int parameter, void* data) noexcept { storages_[parameter]->point(data); }

void ParameterStorages::hand_over(int parameter, const at::Tensor& values) {
  storages_[parameter]->hand_over(values);
}

at::Tensor ParameterStorages::copy(int parameter) { return storages_[parameter]->copy(); }

void ParameterStorages::hold(int parameter) { storages_[parameter]->hold(); }

void ParameterStorages::release(std::span<const int> parameters, bool keep_changes) {
  for (const int parameter : parameters) storages_[parameter]->release(keep_changes);
  for (const int parameter : parameters) storages_[parameter]->publish();
}

void ParameterStorages::check_not_held(int parameter) const {
  if (!storages_[parameter]->held()) return;
  throw Error("the parameter {} is still in a GatheredParameters scope; end that first",
              context_.parameters[parameter].name);
}

void ParameterStorages::reclaim(int parameter, bool always) { storages_[parameter]->reclaim(always); }

Change ParameterStorages::take_change(int parameter) { return storages_[parameter]->take_change(); }

}  // namespace shardrun::zero
