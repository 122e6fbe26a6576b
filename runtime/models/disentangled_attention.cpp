// DeBERTa's attention, which scores content against content, and each against relative positions.
//
// Note [Scores by distance]: in rows of length L there are 2L - 1 distances from a key to a query. With one
// column for each, in order, the L scores that a token needs are a window of its row, which starts one
// column earlier for each later token. Those windows are a strided view, so nothing is gathered, and the
// gradient needs no scatter. One more column keeps the products' sizes even.

#include <utility>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scalar_tensor.h>

#include "runtime/models/block.h"
#include "runtime/models/operators.h"
#include "runtime/models/products.h"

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

/// The rows of the table that rows of some length use.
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

class RelativeRows : public Block {
 public:
  RelativeRows(const Table& table, const Distances& distances) : table_(table), distances_(distances) {}

  at::Tensor forward(const at::Tensor& /*input*/, const Pass& pass) const override {
    const Reach used = reach(distances_, pass.length);
    // A copy, or every layer would page the table in again.
    return pass[table_.weight].narrow(0, used.first, used.count).clone();
  }

  Footprint footprint(Extent& extent) const override {
    extent.tokens = reach(distances_, extent.length).count;
    extent.width = table_.options.width;
    return {};
  }

 private:
  Table table_;
  Distances distances_;
};

/// Queries or keys: a row for each token, and one for each relative position if those are wanted.
struct Projected {
  at::Tensor content;
  at::Tensor positions;
};

class DisentangledAttention : public Block {
 public:
  DisentangledAttention(DisentangledProjections projections, const DisentangledOptions& options)
      : projections_(std::move(projections)), options_(options) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    const Operands operands = project(input, pass);
    at::Tensor weights = masked(scores(operands, pass), pass).softmax(-1);
    if (pass.training) weights = dropped(weights, options_.dropout);
    const at::Tensor mixed = weights.matmul(operands.value);
    return mixed.permute({1, 2, 0, 3}).reshape(input.sizes()).to(input.scalar_type());
  }

  Footprint footprint(Extent& extent) const override {
    Extent inner = extent;
    inner.dtype = product_type(extent.device, extent.dtype);
    Extent scores = inner;
    scores.width = options_.heads * extent.length;
    std::int64_t operands = extent.bytes() + 3 * inner.bytes();
    if (const std::int64_t terms = position_terms(); terms > 0) {
      Extent positions = extent;
      positions.tokens = reach(options_.distances, extent.length).count;
      operands += positions.bytes() + (is_shared() ? extent.bytes() : 0);
      operands += terms * 2 * inner.bytes() / extent.rows;
    }
    extent.widest = std::max(extent.widest, operands + 3 * scores.bytes());
    return {operands + (options_.dropout > 0 ? 2 : 1) * scores.bytes(),
            operands + 3 * scores.bytes() + 2 * inner.bytes()};
  }

 private:
  /// Content is [heads, rows, length, head width], and positions are [heads, 2 length, head width].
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
    // Shared weights see both in one product, and so get one gradient.
    const at::Tensor both = is_shared() ? at::cat({input, positions}) : at::Tensor();
    const auto apply = [&](const BlockPtr& of_content, const BlockPtr& of_positions) -> Projected {
      if (of_content != of_positions) {
        return {by_head(of_content->forward(input, pass), pass),
                of_positions ? of_positions->forward(positions, pass) : at::Tensor()};
      }
      const std::vector<at::Tensor> parts =
          of_content->forward(both, pass).split_with_sizes({input.size(0), positions.size(0)});
      return {by_head(parts[0], pass), parts[1]};
    };
    // Scaling the queries first keeps fp16 scores in range.
    Projected query = apply(projections_.query, projections_.position_query);
    query = {query.content.mul(options_.scale), by_distance(query.positions, pass, /*for_keys=*/true)};
    Projected key = apply(projections_.key, projections_.position_key);
    key.positions = by_distance(key.positions, pass, /*for_keys=*/false);
    return {query, key, by_head(projections_.value->forward(input, pass), pass)};
  }

  at::Tensor by_head(const at::Tensor& tokens, const Pass& pass) const {
    const at::Tensor heads = tokens.view({pass.rows, pass.length, options_.heads, -1}).permute({2, 0, 1, 3});
    return heads.to(product_type(tokens.device(), tokens.scalar_type()), /*non_blocking=*/false,
                    /*copy=*/true, c10::MemoryFormat::Contiguous);
  }

  /// See Note [Scores by distance]. From a key, the distance rises along its window; from a query it falls.
  at::Tensor by_distance(const at::Tensor& positions, const Pass& pass, bool for_keys) const {
    if (!positions.defined()) return {};
    std::vector<std::int64_t> rows = reach(options_.distances, pass.length).rows;
    if (!for_keys) std::ranges::reverse(rows);
    rows.push_back(0);
    // In fp32, since the gradient of a bucket is a sum over its distances.
    at::Tensor spread = positions.to(c10::kFloat).index_select(0, upload(rows, positions.device()));
    if (for_keys) spread.mul_(options_.scale);
    return spread.view({2 * pass.length, options_.heads, -1})
        .transpose(0, 1)
        .to(product_type(positions.device(), positions.scalar_type()), /*non_blocking=*/false, /*copy=*/true,
            c10::MemoryFormat::Contiguous);
  }

  /// [heads, rows, length, length].
  static at::Tensor scores(const Operands& operands, const Pass& pass) {
    const std::int64_t length = pass.length;
    at::Tensor sum = operands.query.content.matmul(operands.key.content.transpose(2, 3));
    const auto windows = [&](const at::Tensor& content, const at::Tensor& positions) {
      const std::int64_t matrix = 2 * length * length;
      return content.flatten(1, 2)
          .bmm(positions.transpose(1, 2))
          .as_strided(sum.sizes(), {pass.rows * matrix, matrix, 2 * length - 1, 1}, length - 1);
    };
    if (operands.key.positions.defined()) sum.add_(windows(operands.query.content, operands.key.positions));
    if (operands.query.positions.defined()) {
      sum.add_(windows(operands.key.content, operands.query.positions).transpose(2, 3));
    }
    return sum;
  }

  static at::Tensor masked(at::Tensor scores, const Pass& pass) {
    if (!pass.key_mask.defined()) return scores;
    const at::Tensor mask = pass.key_mask.transpose(0, 1);
    scores.add_(mask.to(scores.scalar_type()));
    // A query that is padding attends evenly to every position, which seldom matters.
    if (!pass.plain_padding) scores.masked_fill_(mask.transpose(2, 3).ne(0), 0);
    return scores;
  }

  DisentangledProjections projections_;
  DisentangledOptions options_;
};

}  // namespace

BlockPtr relative_rows(const Table& table, const Distances& distances) {
  return std::make_shared<RelativeRows>(table, distances);
}

BlockPtr disentangled_attention(DisentangledProjections projections, const DisentangledOptions& options) {
  return std::make_shared<DisentangledAttention>(std::move(projections), options);
}

}  // namespace shardrun::models
