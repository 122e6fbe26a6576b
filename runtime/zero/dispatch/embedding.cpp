#include "runtime/zero/dispatch/embedding.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <ATen/ops/embedding.h>
#include <ATen/ops/embedding_dense_backward.h>
#include <torch/csrc/autograd/custom_function.h>

#include "runtime/ops/upload.h"
#include "runtime/zero/dispatch/engine_lock.h"
#include "runtime/zero/dispatch/managed_storage.h"

namespace shardrun::zero {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// The rows of an embedding that one lookup uses.
struct UsedRows : torch::CustomClassHolder {
  UsedRows(at::Tensor whole, const Lookup& lookup)
      : embedding(std::move(whole)),
        rows(lookup.keys.begin(), lookup.keys.end()),
        tied_gradient(lookup.tied_gradient) {
    std::ranges::sort(rows);
    rows.erase(std::ranges::unique(rows).begin(), rows.end());
    TORCH_CHECK_INDEX(rows.empty() || (rows.front() >= 0 && rows.back() < embedding.size(0)),
                      "index out of range: row ", rows.front() < 0 ? rows.front() : rows.back(),
                      " was looked up in an embedding of ", embedding.size(0));
    const auto slot_of = [&](std::int64_t key) { return std::ranges::lower_bound(rows, key) - rows.begin(); };
    std::vector<std::int64_t> found(lookup.keys.size());
    std::ranges::transform(lookup.keys, found.begin(), slot_of);
    slots = ops::upload(found, embedding.device()).view(lookup.shape);
    if (lookup.padding_row && std::ranges::binary_search(rows, *lookup.padding_row)) {
      padding_slot = slot_of(*lookup.padding_row);
    }
  }

  at::Tensor values() const {
    DirectAccess* access = DirectAccess::to(embedding);
    const at::Tensor fetched = access != nullptr ? access->fetch_rows(rows) : at::Tensor();
    return fetched.defined() ? fetched : embedding.index_select(0, ops::upload(rows, embedding.device()));
  }

  /// Returns the dense gradient for autograd, or an undefined tensor if the engine took the rows directly.
  at::Tensor gradient_of_embedding(const at::Tensor& gradient) const {
    const at::Tensor sums = at::embedding_dense_backward(gradient.to(c10::kFloat), slots, std::ssize(rows),
                                                         padding_slot, /*scale_grad_by_freq=*/false)
                                .to(embedding.scalar_type());
    at::Tensor dense = tied_gradient ? std::exchange(*tied_gradient, {}) : at::Tensor();
    if (!dense.defined()) {
      const EngineLock lock;
      DirectAccess* access = DirectAccess::to(embedding);
      if (access != nullptr && access->add_gradient_rows(rows, sums)) return {};
      dense = sums.new_zeros(embedding.sizes());
    }
    return dense.index_add_(0, ops::upload(rows, embedding.device()), sums);
  }

  at::Tensor embedding;
  /// The distinct keys, sorted.
  std::vector<std::int64_t> rows;
  /// For each key, the index of its row in `rows`.
  at::Tensor slots;
  std::int64_t padding_slot = -1;
  std::shared_ptr<at::Tensor> tied_gradient;
};

struct RowLookup : torch::autograd::Function<RowLookup> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& embedding, const Lookup& lookup) {
    auto used = c10::make_intrusive<UsedRows>(embedding, lookup);
    at::Tensor found = at::embedding(used->values(), used->slots);
    context->saved_data["used"] = c10::IValue::make_capsule(std::move(used));
    return found;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto used = c10::static_intrusive_pointer_cast<UsedRows>(context->saved_data["used"].toCapsule());
    return {used->gradient_of_embedding(gradients[0]), at::Tensor()};
  }
};

}  // namespace

at::Tensor look_up(const at::Tensor& embedding, const Lookup& lookup) {
  return RowLookup::apply(embedding, lookup);
}

}  // namespace shardrun::zero
