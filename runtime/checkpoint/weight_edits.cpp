#include "runtime/checkpoint/weight_edits.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include <fmt/ranges.h>

#include "runtime/base/error.h"

namespace shardrun::checkpoint {
namespace {

using Index = std::int64_t;

std::vector<float> read_whole(const LazyTensor& tensor) {
  std::vector<float> values(tensor.parameter.numel());
  tensor.read(0, values);
  return values;
}

Index rows_of(const LazyTensor& tensor) {
  return tensor.parameter.shape.empty() ? 1 : tensor.parameter.shape[0];
}

Index columns_of(const LazyTensor& tensor) {
  return tensor.parameter.numel() / std::max<Index>(rows_of(tensor), 1);
}

void check_shapes(bool fit, const LazyTensor& weight, const LazyTensor& other) {
  if (fit) return;
  throw InputError("{} of shape [{}] cannot be merged into {} of shape [{}]", other.parameter.name,
                   fmt::join(other.parameter.shape, ", "), weight.parameter.name,
                   fmt::join(weight.parameter.shape, ", "));
}

/// Calls `edit(row, first column, values)` on each part of a row that is read.
template <typename Edit>
LazyTensor edit_rows(LazyTensor weight, Index columns, Edit edit) {
  weight.read = [read = std::move(weight.read), columns, edit = std::move(edit)](Index begin,
                                                                                 std::span<float> out) {
    read(begin, out);
    while (!out.empty()) {
      const Index count = std::min<Index>(columns - begin % columns, std::ssize(out));
      edit(begin / columns, begin % columns, out.first(count));
      begin += count;
      out = out.subspan(count);
    }
  };
  return weight;
}

LazyTensor multiply_by(LazyTensor weight, std::vector<float> factors, bool by_column) {
  const Index columns = columns_of(weight);
  return edit_rows(std::move(weight), columns,
                   [factors = std::move(factors), by_column](Index row, Index first, std::span<float> part) {
                     for (Index i = 0; i < std::ssize(part); ++i)
                       part[i] *= factors[by_column ? first + i : row];
                   });
}

}  // namespace

LazyTensor add_lora(LazyTensor weight, const Lora& lora) {
  const Index experts = lora.experts;
  const Index inputs = columns_of(lora.a);
  const Index outputs = rows_of(lora.b);
  check_shapes(experts > 0 && rows_of(lora.a) % experts == 0 && columns_of(lora.b) == rows_of(lora.a), weight,
               lora.b);
  check_shapes(weight.parameter.numel() == experts * outputs * inputs, weight, lora.a);
  const Index rank = rows_of(lora.a) / experts;

  // Both factors become [experts, rank, width], so that either can run along the weight's rows.
  std::vector<float> left(lora.b.parameter.numel());
  const std::vector<float> b = read_whole(lora.b);
  for (Index i = 0; i < std::ssize(b); ++i)
    left[((i % experts) * rank + i / experts % rank) * outputs + i / (experts * rank)] = b[i];
  std::vector<float> right = read_whole(lora.a);
  Index rows = outputs;
  Index columns = inputs;
  if (lora.transposed) {
    std::swap(left, right);
    std::swap(rows, columns);
  }
  return edit_rows(std::move(weight), columns,
                   [left = std::move(left), right = std::move(right), rank, rows, columns,
                    scale = lora.scale](Index row, Index first, std::span<float> part) {
                     // The update is summed apart, so that a large weight does not round each of its terms.
                     std::vector<float> update(part.size());
                     for (Index k = row / rows * rank, end = k + rank; k < end; ++k) {
                       const float factor = left[k * rows + row % rows];
                       const float* along = &right[k * columns + first];
                       for (std::size_t i = 0; i < update.size(); ++i) update[i] += factor * along[i];
                     }
                     for (std::size_t i = 0; i < update.size(); ++i) part[i] += scale * update[i];
                   });
}

LazyTensor add_dora(LazyTensor weight, const LazyTensor& original, const Lora& lora,
                    const LazyTensor& magnitudes) {
  const Index rows = rows_of(weight);
  const Index columns = columns_of(weight);
  std::vector<float> factors = read_whole(magnitudes);
  check_shapes(std::ssize(factors) == (lora.transposed ? columns : rows), weight, magnitudes);
  const LazyTensor direction = add_lora(original, lora);
  std::vector<double> squares(factors.size());
  std::vector<float> values(columns);
  for (Index row = 0; row < rows; ++row) {
    direction.read(row * columns, values);
    for (Index i = 0; i < columns; ++i) squares[lora.transposed ? i : row] += double{values[i]} * values[i];
  }
  for (std::size_t i = 0; i < factors.size(); ++i) factors[i] /= static_cast<float>(std::sqrt(squares[i]));
  return multiply_by(add_lora(std::move(weight), lora), std::move(factors), lora.transposed);
}

LazyTensor add_scaled(LazyTensor weight, const LazyTensor& addend, float scale) {
  const Index numel = weight.parameter.numel();
  check_shapes(addend.parameter.numel() == numel, weight, addend);
  return edit_rows(std::move(weight), numel,
                   [terms = read_whole(addend), scale](Index /*row*/, Index first, std::span<float> part) {
                     for (Index i = 0; i < std::ssize(part); ++i) part[i] += scale * terms[first + i];
                   });
}

LazyTensor multiply(LazyTensor weight, const LazyTensor& factors, bool by_column) {
  check_shapes(factors.parameter.numel() == (by_column ? columns_of(weight) : rows_of(weight)), weight,
               factors);
  return multiply_by(std::move(weight), read_whole(factors), by_column);
}

LazyTensor replace_rows(LazyTensor weight, const std::vector<Index>& rows, const LazyTensor& values) {
  const Index columns = columns_of(weight);
  check_shapes(values.parameter.numel() == std::ssize(rows) * columns, weight, values);
  std::map<Index, Index> starts;
  for (Index i = 0; i < std::ssize(rows); ++i) starts[rows[i]] = i * columns;
  return edit_rows(
      std::move(weight), columns,
      [starts = std::move(starts), all = read_whole(values)](Index row, Index first, std::span<float> part) {
        if (const auto start = starts.find(row); start != starts.end())
          std::copy_n(all.begin() + start->second + first, part.size(), part.begin());
      });
}

}  // namespace shardrun::checkpoint
