#include "runtime/ops/attention.h"

#include <cmath>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/tensor.h>

#include "runtime/ops/tokens.h"
#include "tests/ops/device_test.h"

namespace shardrun::ops {
namespace {

using at::Tensor;
using test::close;
using test::equal;
using test::exact;
using test::fails_with;

constexpr std::array kMembers = {&AttentionOperands::query, &AttentionOperands::key,
                                 &AttentionOperands::value, &AttentionOperands::position_query,
                                 &AttentionOperands::position_key};

/// One row, by the definition. `kept` is what dropout multiplies by, [heads, length, length].
Tensor by_definition(const AttentionOperands& row, const AttentionRules& rules, const Tensor& kept) {
  const std::int64_t group = row.query.size(0) / row.key.size(0);
  const Tensor key = row.key.repeat_interleave(group, 0);
  const Tensor distance = at::arange(row.query.size(1)).unsqueeze(1).sub(at::arange(key.size(1)));
  const auto by_distance = [&](const Tensor& content, const Tensor& positions, const Tensor& distances) {
    const Tensor index = distances.add(positions.size(2) / 2).expand({content.size(0), -1, -1});
    return content.matmul(positions[0].mT()).gather(2, index);
  };
  Tensor scores = row.query.matmul(key.mT());
  if (row.position_key.defined()) scores = scores.add(by_distance(row.query, row.position_key, distance));
  if (row.position_query.defined())
    scores = scores.add(by_distance(key, row.position_query, distance.t()).mT());
  scores = scores.mul(rules.scale);
  if (rules.mask.defined()) scores = scores.add(rules.mask);
  if (rules.causal) scores = scores.masked_fill(distance.lt(0), -INFINITY);
  if (rules.window > 0) scores = scores.masked_fill(distance.ge(rules.window), -INFINITY);
  const Tensor blind = scores.eq(-INFINITY).all(2, /*keepdim=*/true);
  const Tensor weights = scores.masked_fill(blind, 0).softmax(2).masked_fill(blind, 0);
  return weights.mul(kept.slice(1, 0, weights.size(1)).slice(2, 0, weights.size(2)))
      .matmul(row.value.repeat_interleave(group, 0));
}

struct Outcome {
  Tensor output;
  AttentionOperands gradients;
};

class Attention : public test::DeviceTest {
 protected:
  /// With the heads of a token side by side, as a projection leaves them.
  Tensor random(std::int64_t rows, std::int64_t heads, std::int64_t tokens, std::int64_t width,
                at::ScalarType type) {
    return place(at::randn({rows, tokens, heads, width}).to(type)).transpose(1, 2);
  }

  Outcome ours(const AttentionOperands& operands, const AttentionRules& rules, const Tensor& gradient) {
    const auto unwritten = [&](const Tensor& like) {
      return place(at::full(like.sizes(), NAN, like.options()));
    };
    Outcome outcome = {unwritten(operands.query)};
    for (const auto member : kMembers) {
      if ((operands.*member).defined()) outcome.gradients.*member = unwritten(operands.*member);
    }
    attention_forward(operands, rules, outcome.output);
    attention_backward(operands, rules, gradient, outcome.gradients);
    return outcome;
  }

  static Outcome expected(const AttentionOperands& operands, const AttentionRules& rules,
                          const Tensor& gradient) {
    AttentionOperands leaves;
    for (const auto member : kMembers) leaves.*member = exact(operands.*member);
    const bool packed = rules.starts.defined();
    const std::int64_t rows = packed ? rules.starts.numel() - 1 : leaves.query.size(0);
    const Tensor ones = at::ones({rows, leaves.query.size(1), packed ? rules.length : leaves.query.size(2),
                                  packed ? rules.length : leaves.key.size(2)});
    const Tensor kept = norm_forward({.input = ones, .dropout = rules.dropout}, {}).output;
    std::vector<Tensor> outputs;
    for (std::int64_t row = 0; row < rows; ++row) {
      const auto part = [&](const Tensor& all) {
        return packed ? all[0].slice(1, rules.starts[row].item<std::int64_t>(),
                                     rules.starts[row + 1].item<std::int64_t>())
                      : all[row];
      };
      AttentionRules own = rules;
      if (rules.mask.defined()) own.mask = rules.mask.expand(ones.sizes())[row];
      const AttentionOperands one = {part(leaves.query), part(leaves.key), part(leaves.value),
                                     leaves.position_query, leaves.position_key};
      outputs.push_back(by_definition(one, own, kept[row]).unsqueeze(0));
    }
    Outcome outcome = {at::cat(outputs, packed ? 2 : 0)};
    outcome.output.backward(exact(gradient));
    for (const auto member : kMembers) {
      if ((leaves.*member).defined()) outcome.gradients.*member = (leaves.*member).grad();
    }
    return outcome;
  }

  void expect_as_defined(const AttentionOperands& operands, const AttentionRules& rules) {
    const Tensor gradient = at::randn(operands.query.sizes()).to(operands.query.scalar_type());
    const Outcome found = ours(operands, rules, gradient);
    const Outcome wanted = expected(operands, rules, gradient);
    // One rounding, after sums of some hundred fp32 terms near 1.
    const double relative = test::rounding(gradient.scalar_type()) + 1e-5;
    EXPECT_TRUE(close(found.output, wanted.output, relative, 1e-5));
    for (const auto member : kMembers) {
      if (!(operands.*member).defined()) continue;
      EXPECT_TRUE(close(found.gradients.*member, wanted.gradients.*member, relative, 1e-5));
    }
  }

  /// Around vectors, panels of keys and blocks of queries.
  const AttentionRules ragged_ = {.scale = 0.125,
                                  .dropout = {0.2, 5},
                                  .starts = at::tensor({0, 1, 13, 101, 48, 17, 49, 32}, at::kLong).cumsum(0),
                                  .length = 101};
  const std::int64_t tokens_ = ragged_.starts[-1].item<std::int64_t>();
};

TEST_P(Attention, RaggedRowsAndGroupsOfHeads) {
  for (const auto type : test::kFloatTypes) {
    for (const std::int64_t width : {1, 11, 64, 117}) {
      for (const std::int64_t window : {-1, 0, 1, 20}) {
        SCOPED_TRACE(testing::Message() << "window " << window << " and width " << width << " in " << type);
        AttentionRules rules = ragged_;
        rules.causal = window >= 0;
        rules.window = std::max<std::int64_t>(window, 0);
        if (width == 11) rules.dropout = {};
        expect_as_defined({random(1, 4, tokens_, width, type), random(1, 2, tokens_, width, type),
                           random(1, 2, tokens_, width, type)},
                          rules);
      }
    }
  }
}

TEST_P(Attention, MasksOfAnyShapeAndQueriesThatSeeNothing) {
  for (const auto& [queries, keys] : {std::pair<std::int64_t, std::int64_t>{50, 70}, {70, 19}}) {
    for (const auto& shape :
         std::vector<std::vector<std::int64_t>>{{2, 1, 1, keys}, {3, queries, keys}, {queries, 1}}) {
      for (const bool causal : {false, true}) {
        SCOPED_TRACE(testing::Message() << "mask " << c10::IntArrayRef(shape) << (causal ? ", causal" : ""));
        const Tensor mask = at::randn(shape).masked_fill(at::rand(shape).lt(0.5), -INFINITY);
        expect_as_defined({random(2, 3, queries, 8, at::kFloat), random(2, 3, keys, 8, at::kFloat),
                           random(2, 3, keys, 8, at::kFloat)},
                          {.scale = 0.3, .dropout = {0.1, 3}, .causal = causal, .mask = mask});
      }
    }
  }
}

TEST_P(Attention, RelativePositions) {
  for (const auto type : test::kFloatTypes) {
    for (const int terms : {1, 2, 3}) {
      SCOPED_TRACE(testing::Message() << "terms " << terms << " in " << type);
      const std::int64_t width = terms == 3 ? 64 : 11;
      const auto positions = [&](int term) {
        return (terms & term) != 0 ? random(1, 2, 2 * ragged_.length - 1, width, type) : Tensor();
      };
      expect_as_defined({random(1, 2, tokens_, width, type), random(1, 2, tokens_, width, type),
                         random(1, 2, tokens_, width, type), positions(1), positions(2)},
                        ragged_);
    }
  }
}

TEST_P(Attention, ARowOfNansLeavesTheOthersAlone) {
  const Tensor heads = random(1, 1, tokens_, 11, at::kFloat);
  const Outcome clean = ours({heads, heads, heads}, ragged_, heads);
  const auto first = ragged_.starts[2].item<std::int64_t>();
  const auto end = ragged_.starts[3].item<std::int64_t>();
  for (const Tensor& tensor : {heads, clean.output, clean.gradients.query, clean.gradients.key}) {
    tensor.slice(2, first, end).fill_(NAN);
  }
  const Outcome spoilt = ours({heads, heads, heads}, ragged_, heads);
  EXPECT_TRUE(equal(spoilt.output, clean.output));
  EXPECT_TRUE(equal(spoilt.gradients.query, clean.gradients.query));
  EXPECT_TRUE(equal(spoilt.gradients.key, clean.gradients.key));
}

TEST_P(Attention, GivesTheSameBitsForAnyNumberOfThreads) {
  const Tensor heads = random(1, 4, tokens_, 24, at::kFloat);
  for (const Tensor& positions : {Tensor(), random(1, 4, 2 * ragged_.length - 1, 24, at::kFloat)}) {
    const AttentionOperands operands = {heads, heads, heads, positions, positions};
    at::set_num_threads(1);
    const Outcome alone = ours(operands, ragged_, heads);
    at::set_num_threads(3);
    const Outcome shared = ours(operands, ragged_, heads);
    EXPECT_TRUE(equal(shared.output, alone.output));
    for (const auto member : kMembers) {
      if (!(operands.*member).defined()) continue;
      EXPECT_TRUE(equal(shared.gradients.*member, alone.gradients.*member));
    }
  }
}

TEST_P(Attention, RefusesOperandsThatDoNotFit) {
  const Tensor heads = random(1, 3, tokens_, 4, at::kFloat);
  const Tensor two = heads.slice(1, 0, 2);
  AttentionRules too_long = ragged_;
  too_long.length = 100;
  EXPECT_THAT([&] { ours({heads, heads, heads}, too_long, heads); }, fails_with("rows of up to 100"));
  EXPECT_THAT([&] { ours({heads, two, two}, {}, heads); }, fails_with("3 heads of queries cannot share 2"));
  EXPECT_THAT([&] { ours({heads, heads, two}, {}, heads); }, fails_with("found the values with sizes"));
  EXPECT_THAT([&] { ours({heads, heads, heads, heads}, {}, heads); },
              fails_with("found the positions with sizes"));
}

INSTANTIATE_TEST_SUITE_P(, Attention, testing::Values("cpu"), [](const auto& run) { return run.param; });

}  // namespace
}  // namespace shardrun::ops
