#include "runtime/ops/matmul.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <string_view>

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "runtime/base/error.h"
#include "runtime/ops/flat.h"
#include "runtime/ops/gpu.h"
#include "runtime/ops/operands.h"
#include "runtime/ops/registration.h"
#include "runtime/ops/threads.h"

namespace shardrun::ops {
namespace {

using kernels::Matmul;

/// In elements; see Note [Aligned rows].
constexpr std::int64_t kAlignment = 64;

std::optional<bool> own_matmul_by_choice() {
  const char* setting = std::getenv("SHARDRUN_CPU_PRODUCTS");
  const std::string_view choice = setting == nullptr ? "" : setting;
  if (choice.empty()) return std::nullopt;
  if (choice == "own" || choice == "library") return choice == "own";
  throw InputError("SHARDRUN_CPU_PRODUCTS is '{}'; unset it, or use own or library", choice);
}

bool own_matmul_is_faster([[maybe_unused]] c10::ScalarType dtype) {
#ifdef __x86_64__
  if (dtype == c10::kHalf) return !__builtin_cpu_supports("amx-fp16");
  if (dtype == c10::kBFloat16 && !__builtin_cpu_supports("avx512bf16")) return true;
  // MKL and oneDNN keep their best kernels for Intel's processors, and those may have AMX.
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("x86-64-v3");
#else
  return false;
#endif
}

const std::byte* advanced(const void* data, kernels::Type type, std::int64_t elements) {
  if (data == nullptr) return nullptr;
  return static_cast<const std::byte*>(data) + elements * (type == kernels::Type::kFp32 ? 4 : 2);
}

/// A tensor's last two dimensions, and the step from one matrix of its batch to the next.
struct Matrices {
  Matrices(const Operands& operands, std::string_view name, const at::Tensor& given, bool transposable) {
    if (!given.defined()) return;
    const bool by_rows = given.stride(-1) == 1 || given.size(-1) == 1;
    const bool by_columns = !by_rows && transposable && (given.stride(-2) == 1 || given.size(-2) == 1);
    tensor = by_rows || by_columns ? given : given.contiguous();
    first = {.data = operands.start(name, tensor),
             .type = operands.type_of(name, tensor),
             .row_stride = by_columns ? 1 : tensor.stride(-2),
             .column_stride = by_columns ? tensor.stride(-1) : 1};
    step = tensor.dim() == 3 ? tensor.stride(0) : 0;
  }

  kernels::Matrix from(std::int64_t index, std::int64_t row, std::int64_t column) const {
    kernels::Matrix part = first;
    part.data = advanced(first.data, first.type,
                         index * step + row * first.row_stride + column * first.column_stride);
    return part;
  }

  at::Tensor tensor;
  kernels::Matrix first;
  std::int64_t step = 0;
};

/// How each matrix of the result is cut up for the threads.
struct Grid {
  Grid(std::int64_t rows, std::int64_t columns, std::int64_t parts) : height(rows), width(columns) {
    constexpr std::int64_t kTile = 96;
    const auto share = [](std::int64_t length, std::int64_t count) {
      return std::min(length, ((length + count - 1) / count + kTile - 1) / kTile * kTile);
    };
    // A part packs its own rows and columns, so the squarest wastes least.
    for (std::int64_t across = 1; across <= parts; ++across) {
      const std::int64_t tall = share(rows, parts / across);
      const std::int64_t wide = share(columns, across);
      if (std::pair(tall * wide, tall + wide) >= std::pair(height * width, height + width)) continue;
      height = tall;
      width = wide;
    }
    down = (rows + height - 1) / height;
    count = down * ((columns + width - 1) / width);
  }

  std::int64_t height;
  std::int64_t width;
  std::int64_t down = 1;
  std::int64_t count = 1;
};

/// The libraries round to the operands' type, so an fp32 result is summed this many rows at a time.
std::int64_t band_rows(c10::Device device, std::int64_t columns) {
  const std::int64_t rows = std::max((device.is_cpu() ? 1 << 20 : 1 << 25) / columns, kAlignment);
  return device.is_cpu() ? rows : rows - rows % kAlignment;
}

/// Where to cut an axis so that all but its tail is aligned; 0 if that gains nothing.
std::int64_t start_of_tail(const at::Tensor& matrix, int axis) {
  const std::int64_t size = matrix.size(axis);
  const bool gains = !matrix.is_cpu() && size % 8 != 0 && matrix.stride(axis) == 1 &&
                     matrix.stride(1 - axis) % kAlignment == 0;
  return gains ? size - size % kAlignment : 0;
}

void library_matmul(const at::Tensor& left, const at::Tensor& right, const at::Tensor& addend,
                    at::Tensor result) {
  if (result.scalar_type() == left.scalar_type()) {
    addend.defined() ? at::addmm_out(result, addend, left, right) : at::mm_out(result, left, right);
    return;
  }
  if (!addend.is_same(result)) addend.defined() ? result.copy_(addend) : result.zero_();
  const std::int64_t band = band_rows(left.device(), result.size(1));
  for (std::int64_t row = 0; row < result.size(0); row += band) {
    const at::Tensor sums = result.slice(0, row, row + band);
    const at::Tensor terms = left.slice(0, row, row + band).mm(right);
    // On a CPU, add_ would first widen the terms into a copy.
    if (sums.is_cpu() && sums.is_contiguous() && terms.is_contiguous()) {
      accumulate({terms}, sums, Onto::kContent);
    } else {
      sums.add_(terms);
    }
  }
}

/// See Note [Aligned rows].
void matmul_in_parts(const at::Tensor& left, const at::Tensor& right, const at::Tensor& addend,
                     const at::Tensor& result) {
  const auto part = [&](int axis, std::int64_t begin, std::int64_t end) {
    const at::Tensor sums = result.slice(axis, begin, end);
    at::Tensor start = addend.is_same(result) ? sums : addend;
    if (addend.defined() && addend.dim() == 1 && axis == 1) start = addend.slice(0, begin, end);
    library_matmul(axis == 0 ? left.slice(0, begin, end) : left,
                   axis == 1 ? right.slice(1, begin, end) : right, start, sums);
  };
  if (const std::int64_t column = start_of_tail(result, 1); column > 0) {
    part(1, 0, column);
    part(1, column, result.size(1));
  } else if (const std::int64_t row = start_of_tail(left, 0); row > 0) {
    part(0, 0, row);
    part(0, row, result.size(0));
  } else if (const std::int64_t term = start_of_tail(left, 1); term > 0) {
    // The tail comes first, so that the bulk of the sum is rounded only once.
    library_matmul(left.slice(1, term), right.slice(0, term), addend, result);
    library_matmul(left.slice(1, 0, term), right.slice(0, 0, term), result, result);
  } else {
    library_matmul(left, right, addend, result);
  }
}

void run_matmul(const at::Tensor& left, const at::Tensor& right, bool left_transposed, bool right_transposed,
                const std::optional<at::Tensor>& addend, const at::Tensor& result) {
  if (result.numel() == 0) return;
  const at::Tensor first = left_transposed ? left.t() : left;
  const at::Tensor second = right_transposed ? right.t() : right;
  if (has_own_matmul(left.device(), left.scalar_type())) {
    cpu_matmul(first, second, 1, addend.value_or(at::Tensor()), result);
  } else {
    matmul_in_parts(first, second, addend.value_or(at::Tensor()), result);
  }
}

const Operator<run_matmul> kMatmul(
    "matmul(Tensor left, Tensor right, bool left_transposed, bool right_transposed, Tensor? addend, "
    "Tensor(a!) result) -> ()");

}  // namespace

bool has_own_matmul(c10::Device device, c10::ScalarType dtype) {
  if (!device.is_cpu() || (dtype != c10::kFloat && dtype != c10::kBFloat16 && dtype != c10::kHalf))
    return false;
  static const std::optional<bool> choice = own_matmul_by_choice();
  return choice.value_or(own_matmul_is_faster(dtype));
}

void require_matmuls(c10::Device device, c10::ScalarType dtype) {
  if (!device.is_cuda() || dtype != c10::kBFloat16) return;
  const GpuProperties gpu = gpu_properties(device);
  if (gpu.major >= 8) return;
  throw InputError(
      "bf16 needs a GPU of compute capability 8.0 or more, and the {} has {}.{}; use --fp16 in its place, or "
      "the fp16 block of a DeepSpeed configuration",
      gpu.name, gpu.major, gpu.minor);
}

std::int64_t matmul_scratch_bytes(c10::Device device, c10::ScalarType dtype, std::int64_t rows,
                                  std::int64_t columns, std::int64_t depth) {
  if (has_own_matmul(device, dtype))
    return 4 * Matmul{.rows = rows, .columns = columns, .depth = depth}.scratch_numel();
  if (!device.is_cpu() || c10::elementSize(dtype) != 2) return 0;
  // As measured with AMX, oneDNN packs a block of each operand.
  return 2 * (std::min<std::int64_t>(rows, 256) + 64) * std::min<std::int64_t>(depth, 1024);
}

std::int64_t fp32_result_bytes(c10::Device device, c10::ScalarType dtype, std::int64_t rows,
                               std::int64_t columns) {
  if (dtype == c10::kFloat || has_own_matmul(device, dtype)) return 0;
  return 2 * std::min(rows, band_rows(device, columns)) * columns;
}

at::Tensor with_aligned_rows(const at::Tensor& like, std::int64_t rows, std::int64_t columns) {
  if (like.is_cpu() || columns < kAlignment) return like.new_empty({rows, columns});
  return like.new_empty_strided({rows, columns}, {(columns + kAlignment - 1) / kAlignment * kAlignment, 1});
}

void matmul(const at::Tensor& left, const at::Tensor& right, Transposed transposed, const at::Tensor& addend,
            const at::Tensor& result) {
  kMatmul(left, right, transposed.left, transposed.right, if_defined(addend), result);
}

void cpu_matmul(const at::Tensor& left, const at::Tensor& right, float scale, const at::Tensor& addend,
                const at::Tensor& result) {
  const std::int64_t rank = result.dim();
  if ((rank != 2 && rank != 3) || left.dim() != rank || right.dim() != rank ||
      left.size(-1) != right.size(-2) || left.size(-2) != result.size(-2) ||
      right.size(-1) != result.size(-1) ||
      (rank == 3 && (left.size(0) != result.size(0) || right.size(0) != result.size(0)))) {
    throw Error("matmul: {} times {} does not make {}", c10::str(left.sizes()), c10::str(right.sizes()),
                c10::str(result.sizes()));
  }
  if (result.numel() == 0) return;
  if (result.stride(-1) != 1 && result.size(-1) != 1)
    throw Error("matmul: the result's rows must be contiguous");
  const Operands operands("matmul", c10::kCPU);
  const auto multiply = cpu_kernels().matmul;
  const Matrices lefts(operands, "the left operand", left, /*transposable=*/true);
  const Matrices rights(operands, "the right operand", right, /*transposable=*/true);
  const Matrices addends(operands, "the addend", addend.defined() ? addend.expand(result.sizes()) : addend,
                         /*transposable=*/false);
  const Matrices results(operands, "the result", result, /*transposable=*/false);

  constexpr std::int64_t kLeastForAThread = 1 << 19;
  const std::int64_t batch = rank == 3 ? result.size(0) : 1;
  const std::int64_t rows = result.size(-2);
  const std::int64_t columns = result.size(-1);
  const std::int64_t depth = left.size(-1);
  const std::int64_t threads = std::clamp<std::int64_t>(result.numel() * depth / kLeastForAThread, 1,
                                                        at::in_parallel_region() ? 1 : at::get_num_threads());
  const Grid grid(rows, columns, (threads + batch - 1) / batch);
  const std::int64_t tasks = batch * grid.count;
  const std::int64_t scratch_numel =
      Matmul{.rows = grid.height, .columns = grid.width, .depth = depth, .left = lefts.first}.scratch_numel();

  parallel_for(0, tasks, (tasks + threads - 1) / threads, [&](std::int64_t begin, std::int64_t end) {
    const at::TensorBase scratch = at::detail::empty_cpu({scratch_numel}, c10::kFloat);
    for (std::int64_t task = begin; task < end; ++task) {
      const std::int64_t index = task / grid.count;
      const std::int64_t row = task % grid.count % grid.down * grid.height;
      const std::int64_t column = task % grid.count / grid.down * grid.width;
      const kernels::Matrix out = results.from(index, row, column);
      multiply({.rows = std::min(grid.height, rows - row),
                .columns = std::min(grid.width, columns - column),
                .depth = depth,
                .left = lefts.from(index, row, 0),
                .right = rights.from(index, 0, column),
                .scale = scale,
                .addend = addends.from(index, row, column),
                .result = const_cast<void*>(out.data),
                .result_type = out.type,
                .result_stride = out.row_stride},
               scratch.mutable_data_ptr<float>());
    }
  });
}

}  // namespace shardrun::ops
