// Blocks that only route tokens: sequences, branches, layers and selections.

#include <functional>
#include <utility>

#include <ATen/ops/cat.h>

#include "runtime/models/autograd.h"
#include "runtime/models/block.h"

namespace shardrun::models {
namespace {

class Sequence : public FusingBlock {
 public:
  explicit Sequence(std::vector<BlockPtr> blocks) : blocks_(std::move(blocks)) {
    std::erase(blocks_, nullptr);
  }

  Deferred extend(Deferred input, const Pass& pass) const override {
    for (const BlockPtr& block : blocks_) input = block->extend(std::move(input), pass);
    return input;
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

class Residual : public FusingBlock {
 public:
  Residual(std::vector<BlockPtr> blocks, BlockPtr shortcut)
      : branch_(std::move(blocks)), shortcut_({std::move(shortcut)}) {}

  Deferred extend(Deferred input, const Pass& pass) const override {
    const at::Tensor values = materialize(std::move(input));
    Deferred sum = branch_.extend({values}, pass);
    if (sum.residual.defined()) sum = {materialize(std::move(sum))};
    sum.residual = shortcut_.forward(values, pass);
    return sum;
  }

  Footprint footprint(Extent& extent) const override {
    const std::int64_t input = extent.bytes();
    const Footprint branch = branch_.footprint(extent);
    // The shortcut's gradient waits for the branch's.
    return {branch.kept, branch.peak + input};
  }

 private:
  Sequence branch_;
  Sequence shortcut_;
};

class Fork : public Block {
 public:
  enum class Join { kAdd, kConcatenate };

  Fork(BlockPtr first, BlockPtr second, Join join)
      : first_(std::move(first)), second_(std::move(second)), join_(join) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    const at::Tensor first = first_->forward(input, pass);
    const at::Tensor second = second_->forward(input, pass);
    return join_ == Join::kAdd ? first.add(second) : at::cat({first, second}, 1);
  }

  Footprint footprint(Extent& extent) const override {
    Extent other = extent;
    const Footprint first = first_->footprint(extent);
    const std::int64_t input = other.bytes();
    Footprint second = second_->footprint(other);
    // The first's gradient waits for the second's backward pass.
    second.peak += extent.bytes();
    if (join_ == Join::kConcatenate) {
      extent.width += other.width;
      // Both are taken to keep the input, which is there only once.
      second = {second.kept - input, second.peak - input};
    }
    return first.then(second);
  }

 private:
  BlockPtr first_;
  BlockPtr second_;
  Join join_;
};

class WithSide : public Block {
 public:
  WithSide(BlockPtr side, std::vector<BlockPtr> blocks)
      : side_(std::move(side)), blocks_(std::move(blocks)) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    Pass inner = pass;
    inner.side = side_->forward({}, pass);
    return blocks_.forward(input, inner);
  }

  Footprint footprint(Extent& extent) const override {
    Extent side = extent;
    Footprint making = side_->footprint(side);
    making.kept += side.bytes();
    return making.then(blocks_.footprint(extent));
  }

 private:
  BlockPtr side_;
  Sequence blocks_;
};

class Features : public Block {
 public:
  explicit Features(std::int64_t width) : width_(width) {}

  at::Tensor forward(const at::Tensor& /*input*/, const Pass& pass) const override {
    const at::Tensor padded =
        upload(pass.batch->features, pass.device()).view({pass.rows * pass.length, width_});
    return pass.pack(padded).to(pass.dtype());
  }

  Footprint footprint(Extent& extent) const override {
    extent.width = width_;
    return {0, 4 * extent.numel() + extent.bytes()};
  }

 private:
  std::int64_t width_;
};

class ZeroPadding : public Block {
 public:
  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    if (!pass.has_unpacked_padding()) return input;
    return input.mul(pass.key_mask.view({-1, 1}).eq(0).to(input.scalar_type()));
  }

  Footprint footprint(Extent& extent) const override { return {0, 2 * extent.bytes()}; }
};

class Layer : public Block {
 public:
  explicit Layer(std::vector<BlockPtr> blocks) : blocks_(std::move(blocks)) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    if (!pass.recompute) return blocks_.forward(input, pass);
    Pass later = pass;
    later.batch = nullptr;
    std::vector<at::Tensor> inputs = {input};
    if (pass.side.defined()) inputs.push_back(pass.side);
    return recomputed(std::move(inputs), [this, later](at::TensorList given) {
      Pass inner = later;
      if (given.size() > 1) inner.side = given[1];
      return blocks_.forward(given[0], inner);
    });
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

/// The gradient of a selection is a matrix of zeros and a copy of it with the selected rows added.
Footprint selection_footprint(Extent& extent, std::int64_t selected) {
  const std::int64_t input = extent.bytes();
  extent.tokens = selected;
  return {0, 2 * input + extent.bytes()};
}

class SelectLabelled : public Block {
 public:
  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    return input.index_select(0, pass.labelled);
  }

  Footprint footprint(Extent& extent) const override { return selection_footprint(extent, extent.labelled); }
};

class SelectOnePerRow : public Block {
 public:
  using Column = std::function<std::int64_t(const Pass& pass, std::int64_t row)>;

  explicit SelectOnePerRow(Column column) : column_(std::move(column)) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    std::vector<std::int64_t> positions(pass.rows);
    for (std::int64_t row = 0; row < pass.rows; ++row) {
      positions[row] = pass.start(row) + column_(pass, row);
    }
    return input.index_select(0, upload(positions, input.device()));
  }

  Footprint footprint(Extent& extent) const override { return selection_footprint(extent, extent.rows); }

 private:
  Column column_;
};

class SelectFinalStates : public Block {
 public:
  explicit SelectFinalStates(bool bidirectional) : directions_(bidirectional ? 2 : 1) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    // Each direction's state passes through any padding to the end of its walk.
    std::vector<std::int64_t> states;
    for (std::int64_t row = 0; row < pass.rows; ++row) {
      states.push_back((pass.start(row + 1) - 1) * directions_);
      if (directions_ == 2) states.push_back(pass.start(row) * directions_ + 1);
    }
    const at::Tensor by_direction = input.view({input.size(0) * directions_, -1});
    return by_direction.index_select(0, upload(states, input.device())).view({pass.rows, -1});
  }

  Footprint footprint(Extent& extent) const override { return selection_footprint(extent, extent.rows); }

 private:
  std::int64_t directions_;
};

}  // namespace

BlockPtr sequence(std::vector<BlockPtr> blocks) { return std::make_shared<Sequence>(std::move(blocks)); }

BlockPtr residual(std::vector<BlockPtr> blocks, BlockPtr shortcut) {
  return std::make_shared<Residual>(std::move(blocks), std::move(shortcut));
}

BlockPtr layer(std::vector<BlockPtr> blocks) { return std::make_shared<Layer>(std::move(blocks)); }

BlockPtr added(BlockPtr first, BlockPtr second) {
  return std::make_shared<Fork>(std::move(first), std::move(second), Fork::Join::kAdd);
}

BlockPtr side_by_side(BlockPtr first, BlockPtr second) {
  return std::make_shared<Fork>(std::move(first), std::move(second), Fork::Join::kConcatenate);
}

BlockPtr with_side(BlockPtr side, std::vector<BlockPtr> blocks) {
  return std::make_shared<WithSide>(std::move(side), std::move(blocks));
}

BlockPtr features(std::int64_t width) { return std::make_shared<Features>(width); }

BlockPtr zero_padding() { return std::make_shared<ZeroPadding>(); }

BlockPtr select_final_states(bool bidirectional) {
  return std::make_shared<SelectFinalStates>(bidirectional);
}

BlockPtr select_labelled() { return std::make_shared<SelectLabelled>(); }

BlockPtr select_first() {
  return std::make_shared<SelectOnePerRow>([](const Pass&, std::int64_t) { return std::int64_t{0}; });
}

BlockPtr select_last(std::optional<std::int64_t> skipped_id) {
  return std::make_shared<SelectOnePerRow>([skipped_id](const Pass& pass, std::int64_t row) {
    const data::Batch& batch = *pass.batch;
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
