#include "runtime/ops/flat.h"

#include <algorithm>

#include <ATen/ops/empty_like.h>

#include "runtime/ops/operands.h"

namespace shardrun::ops {

void convert(const at::Tensor& from, const at::Tensor& to) {
  const Operands operands("convert", to.device());
  const kernels::Convert pass{.numel = to.numel(),
                              .from = operands.flat("the source", from, to.numel()),
                              .from_type = operands.type_of("the source", from),
                              .to = operands.flat("the destination", to, to.numel()),
                              .to_type = operands.type_of("the destination", to)};
  if (pass.from == pass.to && pass.from_type == pass.to_type) return;
  operands.backend().convert(pass);
}

void accumulate(at::TensorList parts, const at::Tensor& sum, Onto onto, const at::Tensor& squares) {
  constexpr std::size_t kMaxParts = kernels::Accumulate::kMaxParts;
  const Operands operands("accumulate", sum.device());
  double* const total = squares.defined() ? operands.flat<double>("the squares", squares, 1) : nullptr;
  kernels::Accumulate pass{.numel = sum.numel(),
                           .sum = operands.flat<float>("the sum", sum, sum.numel()),
                           .onto_content = onto == Onto::kContent};
  if (!parts.empty()) pass.part_type = operands.type_of("a part", parts.front());

  // A pass takes only so many parts, and the first pass would overwrite a later part that is the sum.
  at::Tensor old_sum;
  if (parts.size() > kMaxParts && std::any_of(parts.begin() + kMaxParts, parts.end(), [&](const auto& part) {
        return part.const_data_ptr() == pass.sum;
      })) {
    old_sum = at::empty_like(sum);
    convert(sum, old_sum);
  }

  for (const at::Tensor& part : parts) {
    if (pass.part_count == kMaxParts) {
      operands.backend().accumulate(pass, nullptr);
      pass.part_count = 0;
      pass.onto_content = true;
    }
    const void* data = operands.flat("a part", part, pass.numel);
    operands.expect_type("a part", part, parts.front().scalar_type());
    if (data == pass.sum && pass.part_count == 0 && !pass.onto_content) {
      pass.onto_content = true;  // Saves a store if nothing else is to be added.
    } else {
      pass.parts[pass.part_count++] = data == pass.sum && old_sum.defined() ? old_sum.const_data_ptr() : data;
    }
  }
  if (pass.changes_sum() || total != nullptr) operands.backend().accumulate(pass, total);
}

}  // namespace shardrun::ops
