// Blocks that only route tokens: sequences, branches, layers and picks.

#include <functional>
#include <utility>

#include <ATen/ops/cat.h>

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

class Gated : public Block {
 public:
  explicit Gated(GatedParts parts) : parts_(std::move(parts)) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    const at::Tensor gate = parts_.activation->forward(parts_.gate->forward(input, pass), pass);
    return gate.mul(parts_.value->forward(input, pass));
  }

  Footprint footprint(Extent& extent) const override {
    const Footprint projection = parts_.gate->footprint(extent);
    const Footprint activation = parts_.activation->footprint(extent);
    extent.widest = std::max(extent.widest, projection.kept + 3 * extent.bytes());
    // The product keeps both its factors, and makes a gradient for each.
    return projection.then(activation).then({2 * extent.bytes(), 5 * extent.bytes()});
  }

 private:
  GatedParts parts_;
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
    return upload(pass.batch->features, pass.device())
        .view({pass.rows * pass.length, width_})
        .to(pass.dtype());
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
    if (!pass.key_mask.defined()) return input;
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

class PickFinalStates : public Block {
 public:
  explicit PickFinalStates(bool bidirectional) : directions_(bidirectional ? 2 : 1) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    // Each direction's state passes through the padding to the end of its walk.
    std::vector<std::int64_t> states;
    for (std::int64_t row = 0; row < pass.rows; ++row) {
      states.push_back(((row + 1) * pass.length - 1) * directions_);
      if (directions_ == 2) states.push_back(row * pass.length * directions_ + 1);
    }
    const at::Tensor by_direction = input.view({input.size(0) * directions_, -1});
    return by_direction.index_select(0, upload(states, input.device())).view({pass.rows, -1});
  }

  Footprint footprint(Extent& extent) const override { return pick_footprint(extent, extent.rows); }

 private:
  std::int64_t directions_;
};

}  // namespace

BlockPtr sequence(std::vector<BlockPtr> blocks) { return std::make_shared<Sequence>(std::move(blocks)); }

BlockPtr residual(std::vector<BlockPtr> blocks) { return std::make_shared<Residual>(std::move(blocks)); }

BlockPtr layer(std::vector<BlockPtr> blocks) { return std::make_shared<Layer>(std::move(blocks)); }

BlockPtr added(BlockPtr first, BlockPtr second) {
  return std::make_shared<Fork>(std::move(first), std::move(second), Fork::Join::kAdd);
}

BlockPtr side_by_side(BlockPtr first, BlockPtr second) {
  return std::make_shared<Fork>(std::move(first), std::move(second), Fork::Join::kConcatenate);
}

BlockPtr gated(GatedParts parts) { return std::make_shared<Gated>(std::move(parts)); }

BlockPtr with_side(BlockPtr side, std::vector<BlockPtr> blocks) {
  return std::make_shared<WithSide>(std::move(side), std::move(blocks));
}

BlockPtr features(std::int64_t width) { return std::make_shared<Features>(width); }

BlockPtr zero_padding() { return std::make_shared<ZeroPadding>(); }

BlockPtr pick_final_states(bool bidirectional) { return std::make_shared<PickFinalStates>(bidirectional); }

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
