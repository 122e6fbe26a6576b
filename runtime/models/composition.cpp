// Blocks that only route tokens: sequences, branches, layers and selections.

#include <functional>
#include <utility>

#include <ATen/ops/cat.h>

#include "runtime/models/autograd.h"
#include "runtime/models/block.h"

namespace shardrun::models {
namespace {

enum class Join { kAdd, kConcatenate };

BlockPtr two_branches(const BlockPtr& first, const BlockPtr& second, Join join) {
  const auto forward = [=](const at::Tensor& input, const Pass& pass) {
    const at::Tensor left = first->forward(input, pass);
    const at::Tensor right = second->forward(input, pass);
    return join == Join::kAdd ? left.add(right) : at::cat({left, right}, 1);
  };
  const auto footprint = [=](Extent& extent) {
    Extent other = extent;
    const Footprint left = first->footprint(extent);
    const std::int64_t input = other.bytes();
    Footprint right = second->footprint(other);
    // The first's gradient waits for the second's backward pass.
    right.peak += extent.bytes();
    if (join == Join::kConcatenate) {
      extent.width += other.width;
      // Both are taken to keep the input, which is there only once.
      right = {right.kept - input, right.peak - input};
    }
    return left.then(right);
  };
  return make_block(forward, footprint);
}

/// The gradient of a selection is a matrix of zeros and a copy of it with the selected rows added.
Footprint selection_footprint(Extent& extent, std::int64_t selected) {
  const std::int64_t input = extent.bytes();
  extent.tokens = selected;
  return {0, 2 * input + extent.bytes()};
}

BlockPtr select_one_per_row(const std::function<std::int64_t(const Pass& pass, std::int64_t row)>& column) {
  const auto forward = [=](const at::Tensor& input, const Pass& pass) {
    std::vector<std::int64_t> positions(pass.rows);
    for (std::int64_t row = 0; row < pass.rows; ++row) positions[row] = pass.start(row) + column(pass, row);
    return input.index_select(0, upload(positions, input.device()));
  };
  return make_block(forward, [](Extent& extent) { return selection_footprint(extent, extent.rows); });
}

}  // namespace

BlockPtr sequence(std::vector<BlockPtr> blocks) {
  std::erase(blocks, nullptr);
  const auto extend = [=](Deferred input, const Pass& pass) {
    for (const BlockPtr& block : blocks) input = block->extend(std::move(input), pass);
    return input;
  };
  const auto footprint = [=](Extent& extent) {
    Footprint total;
    for (const BlockPtr& block : blocks) {
      const std::int64_t input = extent.bytes();
      total = total.then(block->footprint(extent));
      extent.widest = std::max(extent.widest, input + extent.bytes());
    }
    return total;
  };
  return make_fusing_block({extend, footprint});
}

BlockPtr residual(std::vector<BlockPtr> blocks, const BlockPtr& shortcut) {
  const BlockPtr branch = sequence(std::move(blocks));
  const auto extend = [=](Deferred input, const Pass& pass) {
    const at::Tensor values = materialize(std::move(input));
    Deferred sum = branch->extend({values}, pass);
    if (sum.residual.defined()) sum = {materialize(std::move(sum))};
    sum.residual = shortcut ? shortcut->forward(values, pass) : values;
    return sum;
  };
  const auto footprint = [=](Extent& extent) {
    const std::int64_t input = extent.bytes();
    const Footprint inside = branch->footprint(extent);
    // The shortcut's gradient waits for the branch's.
    return Footprint{inside.kept, inside.peak + input};
  };
  return make_fusing_block({extend, footprint});
}

BlockPtr layer(std::vector<BlockPtr> blocks) {
  const BlockPtr body = sequence(std::move(blocks));
  const auto forward = [=](const at::Tensor& input, const Pass& pass) {
    if (!pass.recompute) return body->forward(input, pass);
    Pass later = pass;
    later.batch = nullptr;
    std::vector<at::Tensor> inputs = {input};
    if (pass.side.defined()) inputs.push_back(pass.side);
    return recomputed(std::move(inputs), [body, later](at::TensorList given) {
      Pass inner = later;
      if (given.size() > 1) inner.side = given[1];
      return body->forward(given[0], inner);
    });
  };
  const auto footprint = [=](Extent& extent) {
    const std::int64_t input = extent.bytes();
    const Footprint inside = body->footprint(extent);
    // The recomputed output and its gradient last through the nested backward pass.
    return extent.recompute ? Footprint{input, inside.peak + 2 * extent.bytes()} : inside;
  };
  return make_block(forward, footprint);
}

BlockPtr per_head(const BlockPtr& block, std::int64_t head_width) {
  const auto forward = [=](const at::Tensor& input, const Pass& pass) {
    return block->forward(input.reshape({-1, head_width}), pass).view(input.sizes());
  };
  const auto footprint = [=](const Extent& extent) {
    Extent heads = extent;
    heads.tokens *= extent.width / head_width;
    heads.width = head_width;
    return block->footprint(heads);
  };
  return make_block(forward, footprint);
}

BlockPtr added(const BlockPtr& first, const BlockPtr& second) {
  return two_branches(first, second, Join::kAdd);
}

BlockPtr side_by_side(const BlockPtr& first, const BlockPtr& second) {
  return two_branches(first, second, Join::kConcatenate);
}

BlockPtr with_side(const BlockPtr& side, std::vector<BlockPtr> blocks) {
  const BlockPtr body = sequence(std::move(blocks));
  const auto forward = [=](const at::Tensor& input, const Pass& pass) {
    Pass inner = pass;
    inner.side = side->forward({}, pass);
    return body->forward(input, inner);
  };
  const auto footprint = [=](Extent& extent) {
    Extent of_side = extent;
    Footprint making = side->footprint(of_side);
    making.kept += of_side.bytes();
    return making.then(body->footprint(extent));
  };
  return make_block(forward, footprint);
}

BlockPtr features(std::int64_t width) {
  const auto forward = [=](const at::Tensor& /*input*/, const Pass& pass) {
    const at::Tensor padded =
        upload(pass.batch->features, pass.device()).view({pass.rows * pass.length, width});
    return pass.pack(padded).to(pass.dtype());
  };
  const auto footprint = [=](Extent& extent) {
    extent.width = width;
    return Footprint{0, 4 * extent.numel() + extent.bytes()};
  };
  return make_block(forward, footprint);
}

BlockPtr zero_padding() {
  const auto forward = [](const at::Tensor& input, const Pass& pass) {
    if (!pass.has_unpacked_padding()) return input;
    return input.mul(pass.key_mask.view({-1, 1}).eq(0).to(input.scalar_type()));
  };
  return make_block(forward, [](Extent& extent) { return Footprint{0, 2 * extent.bytes()}; });
}

BlockPtr select_final_states(bool bidirectional) {
  const std::int64_t directions = bidirectional ? 2 : 1;
  const auto forward = [=](const at::Tensor& input, const Pass& pass) {
    // Each direction's state passes through any padding to the end of its walk.
    std::vector<std::int64_t> states;
    for (std::int64_t row = 0; row < pass.rows; ++row) {
      states.push_back((pass.start(row + 1) - 1) * directions);
      if (bidirectional) states.push_back(pass.start(row) * directions + 1);
    }
    const at::Tensor by_direction = input.view({input.size(0) * directions, -1});
    return by_direction.index_select(0, upload(states, input.device())).view({pass.rows, -1});
  };
  return make_block(forward, [](Extent& extent) { return selection_footprint(extent, extent.rows); });
}

BlockPtr select_labelled() {
  return make_block(
      [](const at::Tensor& input, const Pass& pass) { return input.index_select(0, pass.labelled); },
      [](Extent& extent) { return selection_footprint(extent, extent.labelled); });
}

BlockPtr select_first() {
  return select_one_per_row([](const Pass&, std::int64_t) { return std::int64_t{0}; });
}

BlockPtr select_last(std::optional<std::int64_t> skipped_id) {
  return select_one_per_row([skipped_id](const Pass& pass, std::int64_t row) {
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
