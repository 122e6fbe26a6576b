#include "runtime/models/block.h"
#include "runtime/models/lookup_keys.h"
#include "runtime/zero/dispatch/embedding.h"

namespace shardrun::models {
namespace {

class Lookup : public Block {
 public:
  Lookup(const Table& table, LookupKey key) : table_(table), key_(key) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    const std::vector<std::int64_t> keys = lookup_keys(pass, key_, table_.options);
    const at::Tensor found = zero::look_up(
        pass[table_.weight], {.keys = keys,
                              .shape = {std::ssize(keys)},
                              .padding_row = table_.options.padding_row,
                              .handover = key_ == LookupKey::kToken ? pass.tied_gradient : nullptr});
    return input.defined() ? input.add(found) : found;
  }

  Footprint footprint(Extent& extent) const override {
    extent.width = table_.options.width;
    const std::int64_t widened = extent.dtype == c10::kFloat ? 0 : 4 * extent.numel();
    const std::int64_t sums = 4 * std::min(extent.tokens, table_.options.rows) * extent.width;
    return {8 * extent.tokens, std::max(3 * extent.bytes(), extent.bytes() + widened + sums)};
  }

 private:
  Table table_;
  LookupKey key_;
};

}  // namespace

Table table(Blueprint& blueprint, const std::string& name, const TableOptions& options) {
  const Origin origin = {
      .fill = options.fill, .deviation = blueprint.deviation(), .zero_row = options.padding_row};
  return {blueprint.add({.parameter = {name + ".weight", {options.rows, options.width}},
                         .origin = origin,
                         .is_table = true}),
          options};
}

BlockPtr lookup(const Table& table, LookupKey key) { return std::make_shared<Lookup>(table, key); }

}  // namespace shardrun::models
