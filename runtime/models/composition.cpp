// Blocks that only route tokens: sequences, residual connections, layers and picks.

#include <functional>
#include <utility>

#include "runtime/models/autograd.h"
#include "runtime/models/block.h"

namespace shardrun::models {
namespace {

class Sequence : public Block {
 public:
  explicit Sequence(std::vector<BlockPtr> blocks) : blocks_(std::move(blocks)) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    at::Tensor hidden = input;
    for (const BlockPtr& block : blocks_) hidden = block->forward(hidden, pass);
    return hidden;
  }

  Footprint footprint(Extent& extent) const override {
    Footprint total;
    for (const BlockPtr& block : blocks_) {
      const std::int64_t input = extent.bytes();
      total = total.then(block->footprint(extent));
      extent.widest = std::max(extent.widest, input + extent.bytes());
    }
    return total;
  }

 private:
  std::vector<BlockPtr> blocks_;
};

class Residual : public Block {
 public:
  explicit Residual(std::vector<BlockPtr> blocks) : branch_(std::move(blocks)) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    return branch_.forward(input, pass).add(input);
  }

  Footprint footprint(Extent& extent) const override {
    const Footprint branch = branch_.footprint(extent);
    // The sum's gradient waits for the branch's.
    return {branch.kept, branch.peak + extent.bytes()};
  }

 private:
  Sequence branch_;
};

class Layer : public Block {
 public:
  explicit Layer(std::vector<BlockPtr> blocks) : blocks_(std::move(blocks)) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    if (!pass.recompute) return blocks_.forward(input, pass);
    Pass later = pass;
    later.batch = nullptr;
    return recomputed(input,
                      [this, later](const at::Tensor& hidden) { return blocks_.forward(hidden, later); });
  }

  Footprint footprint(Extent& extent) const override {
    const std::int64_t input = extent.bytes();
    const Footprint inside = blocks_.footprint(extent);
    // The recomputed output and its gradient last through the nested backward pass.
    return extent.recompute ? Footprint{input, inside.peak + 2 * extent.bytes()} : inside;
  }

 private:
  Sequence blocks_;
};

/// The gradient of a pick is a matrix of zeros and a copy of it with the picked rows added.
Footprint pick_footprint(Extent& extent, std::int64_t picked) {
  const std::int64_t input = extent.bytes();
  extent.tokens = picked;
  return {0, 2 * input + extent.bytes()};
}

class PickLabelled : public Block {
 public:
  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    return input.index_select(0, pass.labelled);
  }

  Footprint footprint(Extent& extent) const override { return pick_footprint(extent, extent.labelled); }
};

class PickOnePerRow : public Block {
 public:
  using Column = std::function<std::int64_t(const data::Batch& batch, std::int64_t row)>;

  explicit PickOnePerRow(Column column) : column_(std::move(column)) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    std::vector<std::int64_t> positions(pass.rows);
    for (std::int64_t row = 0; row < pass.rows; ++row) {
      positions[row] = row * pass.length + column_(*pass.batch, row);
    }
    return input.index_select(0, upload(positions, input.device()));
  }

  Footprint footprint(Extent& extent) const override { return pick_footprint(extent, extent.rows); }

 private:
  Column column_;
};

}  // namespace

BlockPtr sequence(std::vector<BlockPtr> blocks) { return std::make_shared<Sequence>(std::move(blocks)); }

BlockPtr residual(std::vector<BlockPtr> blocks) { return std::make_shared<Residual>(std::move(blocks)); }

BlockPtr layer(std::vector<BlockPtr> blocks) { return std::make_shared<Layer>(std::move(blocks)); }

BlockPtr pick_labelled() { return std::make_shared<PickLabelled>(); }

BlockPtr pick_first() {
  return std::make_shared<PickOnePerRow>([](const data::Batch&, std::int64_t) { return std::int64_t{0}; });
}

BlockPtr pick_last(std::optional<std::int64_t> skipped_id) {
  return std::make_shared<PickOnePerRow>([skipped_id](const data::Batch& batch, std::int64_t row) {
    std::int64_t column = batch.length - 1;
    for (; column > 0; --column) {
      const std::int64_t position = row * batch.length + column;
      const bool real = batch.attention_mask.empty() || batch.attention_mask[position] != 0;
      if (real && batch.input_ids[position] != skipped_id) break;
    }
    return column;
  });
}

}  // namespace shardrun::models
