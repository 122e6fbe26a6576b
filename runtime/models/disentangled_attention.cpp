// DeBERTa's attention, which scores content against content, and each against relative positions.
//
// Note [Scores by distance]: in rows of length L there are 2L - 1 distances from a key to a query. With one
// column for each, in order, the L scores that a token needs are a window of its row, which starts one
// column earlier for each later token. Those windows are a strided view, so nothing is gathered, and the
// gradient needs no scatter. One more column keeps the matmuls' sizes even.

#include <functional>
#include <ranges>
#include <utility>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scalar_tensor.h>

#include "runtime/models/fusion.h"
#include "runtime/models/matmuls.h"
#include "runtime/models/operators.h"

namespace shardrun::models {
namespace {

/// The bucket of each distance from 0 to `length` - 1.
std::vector<std::int64_t> buckets(const Distances& distances, std::int64_t length) {
  const at::Tensor all = at::arange(length, at::TensorOptions(c10::kFloat));
  const std::int64_t exact = distances.span / 2;
  if (distances.farthest > 0 && length > exact + 1) {
    // LibTorch's own logarithm, since at the edge of a bucket the last bit decides.
    const at::Tensor whole = at::scalar_tensor((distances.farthest - 1.0) / exact, c10::kFloat).log();
    all.slice(0, exact + 1).div_(exact).log_().div_(whole).mul_(exact - 1).ceil_().add_(exact);
  }
  const float* values = all.const_data_ptr<float>();
  return {values, values + length};
}

/// The rows of the embedding that rows of some length use.
struct Reach {
  std::int64_t first = 0;
  std::int64_t count = 0;
  /// For each distance (query less key) from 1 - length to length - 1, its row less `first`.
  std::vector<std::int64_t> rows;
};

Reach reach(const Distances& distances, std::int64_t length) {
  const std::vector<std::int64_t> bucket = buckets(distances, length);
  Reach result;
  for (std::int64_t distance = 1 - length; distance < length; ++distance) {
    const std::int64_t offset = distance < 0 ? -bucket[-distance] : bucket[distance];
    result.rows.push_back(std::clamp<std::int64_t>(distances.span + offset, 0, 2 * distances.span - 1));
  }
  result.first = result.rows.front();
  result.count = result.rows.back() - result.first + 1;
  for (std::int64_t& row : result.rows) row -= result.first;
  return result;
}

/// Queries or keys: a row for each token, and one for each relative position if those are wanted.
struct Projected {
  at::Tensor content;
  at::Tensor positions;
};

class DisentangledAttention {
 public:
  DisentangledAttention(DisentangledProjections projections, const DisentangledOptions& options)
      : projections_(std::move(projections)), options_(options) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const {
    const Operands operands = project(input, pass);
    const double dropout = pass.training ? options_.dropout : 0;
    if (input.is_cpu() && !pass.has_unpacked_padding()) return on_cpu(operands, dropout, pass);
    return step_by_step(operands, dropout, pass);
  }

  Footprint footprint(Extent& extent) const {
    const std::int64_t terms = position_terms();
    extent.attention_width += extent.width;
    Extent positions = extent;
    positions.tokens = terms > 0 ? reach(options_.distances, extent.length).count : 0;
    const std::int64_t inputs = (is_shared() ? 2 : 1) * extent.bytes() + positions.bytes();
    const std::int64_t operands = 3 * extent.bytes() + terms * 2 * extent.bytes() / extent.rows;
    const std::int64_t kept = inputs + operands;
    if (extent.device.is_cpu()) {
      extent.widest = std::max(extent.widest, kept + extent.bytes());
      return {kept,
              kept + operands + extent.bytes() +
                  ops::attention_workspace_bytes(extent.length, extent.width / options_.heads, terms > 0)};
    }
    Extent scores = extent;
    scores.width = options_.heads * extent.length;
    extent.widest = std::max(extent.widest, kept + 3 * scores.bytes());
    return {kept + (options_.dropout > 0 ? 2 : 1) * scores.bytes(),
            kept + 3 * scores.bytes() + 2 * extent.bytes()};
  }

 private:
  struct Operands {
    Projected query;
    Projected key;
    at::Tensor value;
  };

  std::int64_t position_terms() const {
    return (projections_.position_query ? 1 : 0) + (projections_.position_key ? 1 : 0);
  }

  bool is_shared() const {
    return projections_.position_query == projections_.query || projections_.position_key == projections_.key;
  }

  Operands project(const at::Tensor& input, const Pass& pass) const {
    at::Tensor positions;
    if (position_terms() > 0) {
      // One use of the side input for each layer, so that recomputation sums its gradient in the same order.
      positions = dropped(pass.side.alias(), pass.training ? options_.position_dropout : 0);
    }
    // Shared weights see both in one matmul, and so get one gradient.
    const at::Tensor both = is_shared() ? at::cat({input, positions}) : at::Tensor();
    const auto apply = [&](const BlockPtr& of_content, const BlockPtr& of_positions) -> Projected {
      if (of_content != of_positions) {
        return {of_content->forward(input, pass),
                of_positions ? of_positions->forward(positions, pass) : at::Tensor()};
      }
      const std::vector<at::Tensor> parts =
          of_content->forward(both, pass).split_with_sizes({input.size(0), positions.size(0)});
      return {parts[0], parts[1]};
    };
    return {apply(projections_.query, projections_.position_query),
            apply(projections_.key, projections_.position_key), projections_.value->forward(input, pass)};
  }

  /// In fp32, since the gradient of a bucket is a sum over its distances.
  static at::Tensor spread(const at::Tensor& positions, const std::vector<std::int64_t>& rows) {
    return positions.to(c10::kFloat).index_select(0, upload(rows, positions.device()));
  }

  at::Tensor on_cpu(const Operands& operands, double dropout, const Pass& pass) const {
    const auto heads = [&](const at::Tensor& matrix, std::int64_t rows) {
      return matrix.view({rows, matrix.size(0) / rows, options_.heads, -1}).transpose(1, 2);
    };
    const auto each_distance = [&](const at::Tensor& positions) {
      if (!positions.defined()) return positions;
      const std::vector<std::int64_t> rows = reach(options_.distances, pass.length).rows;
      const bool as_they_are = std::ranges::equal(rows, std::views::iota(std::int64_t{0}, positions.size(0)));
      return heads(as_they_are ? positions : spread(positions, rows).to(positions.scalar_type()), 1);
    };
    const std::int64_t rows = pass.is_packed() ? 1 : pass.rows;
    return joined(attended_on_cpu(
        {heads(operands.query.content, rows), heads(operands.key.content, rows), heads(operands.value, rows),
         each_distance(operands.query.positions), each_distance(operands.key.positions)},
        {.scale = options_.scale,
         .dropout = ops::Dropout::draw(dropout, c10::kCPU),
         .starts = pass.is_packed() ? pass.starts : at::Tensor(),
         .length = pass.length}));
  }

  at::Tensor step_by_step(const Operands& operands, double dropout, const Pass& pass) const {
    // Scaling the queries first keeps fp16 scores in range.
    const Projected query = {by_head(operands.query.content, pass).mul(options_.scale),
                             by_distance(operands.query.positions, pass, /*for_keys=*/true)};
    const Projected key = {by_head(operands.key.content, pass),
                           by_distance(operands.key.positions, pass, /*for_keys=*/false)};
    const at::Tensor weights = dropped(masked(scores(query, key, pass), pass).softmax(-1), dropout);
    const at::Tensor mixed = weights.matmul(by_head(operands.value, pass));
    return pass.pack(joined(mixed.transpose(0, 1))).to(operands.value.scalar_type());
  }

  /// [heads, rows, length, head width].
  at::Tensor by_head(const at::Tensor& tokens, const Pass& pass) const {
    const at::Tensor heads =
        pass.pad(tokens).view({pass.rows, pass.length, options_.heads, -1}).permute({2, 0, 1, 3});
    return heads.to(matmul_type(tokens.device(), tokens.scalar_type()), /*non_blocking=*/false,
                    /*copy=*/true, c10::MemoryFormat::Contiguous);
  }

  /// [heads, 2 length, head width]; see Note [Scores by distance]. From a key, the distance rises along its
  /// window; from a query it falls.
  at::Tensor by_distance(const at::Tensor& positions, const Pass& pass, bool for_keys) const {
    if (!positions.defined()) return {};
    std::vector<std::int64_t> rows = reach(options_.distances, pass.length).rows;
    if (!for_keys) std::ranges::reverse(rows);
    rows.push_back(0);
    at::Tensor wide = spread(positions, rows);
    if (for_keys) wide.mul_(options_.scale);
    return wide.view({2 * pass.length, options_.heads, -1})
        .transpose(0, 1)
        .to(matmul_type(positions.device(), positions.scalar_type()), /*non_blocking=*/false, /*copy=*/true,
            c10::MemoryFormat::Contiguous);
  }

  /// [heads, rows, length, length].
  static at::Tensor scores(const Projected& query, const Projected& key, const Pass& pass) {
    const std::int64_t length = pass.length;
    at::Tensor sum = query.content.matmul(key.content.transpose(2, 3));
    const auto windows = [&](const at::Tensor& content, const at::Tensor& positions) {
      const std::int64_t matrix = 2 * length * length;
      return content.flatten(1, 2)
          .bmm(positions.transpose(1, 2))
          .as_strided(sum.sizes(), {pass.rows * matrix, matrix, 2 * length - 1, 1}, length - 1);
    };
    if (key.positions.defined()) sum.add_(windows(query.content, key.positions));
    if (query.positions.defined()) {
      sum.add_(windows(key.content, query.positions).transpose(2, 3));
    }
    return sum;
  }

  static at::Tensor masked(at::Tensor scores, const Pass& pass) {
    if (!pass.key_mask.defined()) return scores;
    const at::Tensor mask = pass.key_mask.transpose(0, 1);
    scores.add_(mask.to(scores.scalar_type()));
    // A query that is padding attends evenly to every position, which seldom matters.
    if (pass.has_unpacked_padding()) scores.masked_fill_(mask.transpose(2, 3).ne(0), 0);
    return scores;
  }

  DisentangledProjections projections_;
  DisentangledOptions options_;
};

}  // namespace

BlockPtr relative_rows(const Embedding& embedding, const Distances& distances) {
  const auto forward = [=](const at::Tensor& /*input*/, const Pass& pass) {
    const Reach used = reach(distances, pass.length);
    // A copy, or every layer would page the embedding in again.
    return pass[embedding.weight].narrow(0, used.first, used.count).clone();
  };
  const auto footprint = [=](Extent& extent) {
    extent.tokens = reach(distances, extent.length).count;
    extent.width = embedding.options.width;
    return Footprint();
  };
  return make_block(forward, footprint);
}

BlockPtr disentangled_attention(DisentangledProjections projections, const DisentangledOptions& options) {
  const DisentangledAttention block(std::move(projections), options);
  return make_block(std::bind_front(&DisentangledAttention::forward, block),
                    std::bind_front(&DisentangledAttention::footprint, block));
}

}  // namespace shardrun::models
