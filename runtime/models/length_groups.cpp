#include "runtime/models/length_groups.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>
#include <span>

namespace shardrun::models {
namespace {

/// The longest row comes first.
Pass pass_of_rows(const Pass& whole, std::span<const std::int64_t> lengths) {
  Pass pass{.parameters = whole.parameters,
            .rows = std::ssize(lengths),
            .length = lengths.front(),
            .training = whole.training};
  std::vector<std::int64_t> starts{0};
  std::vector<std::int64_t> positions;
  std::vector<float> mask(pass.rows * pass.length, -std::numeric_limits<float>::infinity());
  for (std::int64_t row = 0; row < pass.rows; ++row) {
    for (std::int64_t column = 0; column < lengths[row]; ++column) {
      positions.push_back(row * pass.length + column);
      mask[positions.back()] = 0;
    }
    starts.push_back(std::ssize(positions));
  }
  pass.starts = upload(starts, c10::kCPU);
  if (lengths.back() == pass.length) return pass;
  const c10::Device device = whole.device();
  pass.key_mask = upload(mask, device).view({pass.rows, 1, 1, pass.length});
  pass.device_starts = upload(starts, device).to(c10::kInt);
  pass.positions = upload(positions, device);
  return pass;
}

}  // namespace

LengthGroups group_by_length(const Pass& pass, std::int64_t short_length) {
  const auto length_of = [&](std::int64_t row) { return pass.start(row + 1) - pass.start(row); };
  std::vector<std::int64_t> rows(pass.rows);
  std::iota(rows.begin(), rows.end(), 0);
  std::ranges::stable_sort(rows, std::greater(), length_of);
  std::vector<std::int64_t> lengths(pass.rows);
  std::ranges::transform(rows, lengths.begin(), length_of);

  LengthGroups groups;
  for (auto first = lengths.begin(); first != lengths.end();) {
    const auto end = std::find_if(first, lengths.end(), [&](std::int64_t length) {
      return *first > short_length && 4 * length < 3 * *first;
    });
    if (end - first == pass.rows) return {};
    groups.passes.push_back(pass_of_rows(pass, {first, end}));
    groups.tokens.push_back(std::reduce(first, end));
    first = end;
  }

  std::vector<std::int64_t> order;
  std::vector<std::int64_t> inverse(pass.start(pass.rows));
  for (const std::int64_t row : rows) {
    for (std::int64_t token = pass.start(row); token < pass.start(row + 1); ++token) {
      inverse[token] = std::ssize(order);
      order.push_back(token);
    }
  }
  groups.order = upload(order, pass.device());
  groups.inverse = upload(inverse, pass.device());
  return groups;
}

}  // namespace shardrun::models
