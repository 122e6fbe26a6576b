#include <utility>

#include <ATen/ops/embedding_dense_backward.h>

#include "runtime/models/autograd.h"
#include "runtime/models/block.h"
#include "runtime/models/lookup_keys.h"

namespace shardrun::models {
namespace {

/// The rows of a table that a batch uses.
struct UsedRows {
  /// Each one once.
  at::Tensor rows;
  /// For each token, the index of its row in `rows`.
  at::Tensor slots;
  /// The padding row's index in `rows`, or -1.
  std::int64_t padding_slot = -1;
};

UsedRows used_rows(const std::vector<std::int64_t>& keys, std::optional<std::int64_t> padding_row,
                   c10::Device device) {
  std::vector<std::int64_t> rows = keys;
  std::ranges::sort(rows);
  rows.erase(std::ranges::unique(rows).begin(), rows.end());
  const auto slot_of = [&](std::int64_t key) { return std::ranges::lower_bound(rows, key) - rows.begin(); };
  std::vector<std::int64_t> slots(keys.size());
  std::ranges::transform(keys, slots.begin(), slot_of);
  const bool padded = padding_row && std::ranges::binary_search(rows, *padding_row);
  return {upload(rows, device), upload(slots, device), padded ? slot_of(*padding_row) : -1};
}

class Lookup : public Block {
 public:
  Lookup(const Table& table, LookupKey key) : table_(table), key_(key) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    const at::Tensor& weight = pass[table_.weight];
    const std::vector<std::int64_t> wanted = lookup_keys(pass, key_, table_.options);
    const auto handover = key_ == LookupKey::kToken ? pass.tied_gradient : std::make_shared<at::Tensor>();
    const at::Tensor found = differentiable({weight}, [&] {
      const UsedRows used = used_rows(wanted, table_.options.padding_row, weight.device());
      return Step{weight.index_select(0, upload(wanted, weight.device())),
                  [this, used, handover](const at::Tensor& gradient) {
                    return std::vector{add_rows(std::exchange(*handover, {}), used, gradient)};
                  }};
    });
    return input.defined() ? input.add(found) : found;
  }

  Footprint footprint(Extent& extent) const override {
    extent.width = table_.options.width;
    const std::int64_t widened = extent.dtype == c10::kFloat ? 0 : 4 * extent.numel();
    const std::int64_t sums = 4 * std::min(extent.tokens, table_.options.rows) * extent.width;
    return {8 * extent.tokens, std::max(3 * extent.bytes(), extent.bytes() + widened + sums)};
  }

 private:
  /// A row's thousands of uses are summed in fp32 and in a fixed order, and only then added to `dense`.
  at::Tensor add_rows(at::Tensor dense, const UsedRows& used, const at::Tensor& gradient) const {
    const at::Tensor sums =
        at::embedding_dense_backward(gradient.to(c10::kFloat), used.slots, used.rows.numel(),
                                     used.padding_slot, /*scale_grad_by_freq=*/false);
    if (!dense.defined()) dense = gradient.new_zeros({table_.options.rows, table_.options.width});
    dense.index_add_(0, used.rows, sums.to(dense.scalar_type()));
    return dense;
  }

  Table table_;
  LookupKey key_;
};

}  // namespace

Table table(Blueprint& blueprint, const std::string& name, const TableOptions& options) {
  const Origin origin = {
      .fill = options.fill, .deviation = blueprint.deviation(), .zero_row = options.padding_row};
  return {blueprint.add({.parameter = {name + ".weight", {options.rows, options.width}}, .origin = origin}),
          options};
}

BlockPtr lookup(const Table& table, LookupKey key) { return std::make_shared<Lookup>(table, key); }

}  // namespace shardrun::models
