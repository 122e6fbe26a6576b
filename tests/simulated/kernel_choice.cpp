// What would decide among a real GPU's kernels: the alignment of a matmul's
// matrices, TF32 and determinism.

#include <algorithm>

#include <ATen/Context.h>
#include <ATen/record_function.h>
#include <torch/library.h>

#include "tests/simulated/operators.h"
#include "tests/simulated/report.h"

namespace shardrun::simulated {
namespace {

/// For cuBLAS's fast kernels, each row (or column, if those are contiguous)
/// must be whole blocks of 16 bytes.
bool is_aligned(const at::Tensor& matrix) {
  const int along = matrix.stride(1) == 1 ? 1 : 0;
  const auto whole = [&](std::int64_t numel) { return numel * matrix.element_size() % 16 == 0; };
  return whole(matrix.storage_offset()) && whole(matrix.size(along)) && whole(matrix.stride(1 - along));
}

/// Logs "matmul MULTIPLICATIONS aligned|unaligned tf32|exact
/// deterministic|free".
std::unique_ptr<at::ObserverContext> note_matmul(const at::RecordFunction& call) {
  const std::string_view name = call.name();
  if ((name != "aten::mm" && name != "aten::addmm") || std::string_view(call.overload_name()) != "out")
    return nullptr;
  const c10::ArrayRef<const c10::IValue> inputs = call.inputs();
  const std::size_t first = name == "aten::mm" ? 0 : 1;
  const std::array matrices{inputs[first].toTensor(), inputs[first + 1].toTensor(), inputs.back().toTensor()};
  if (!matrices[0].is_cuda()) return nullptr;
  const at::Context& context = at::globalContext();
  note(fmt::format("matmul {} {} {} {}", matrices[0].numel() * matrices[1].size(1),
                   std::ranges::all_of(matrices, is_aligned) ? "aligned" : "unaligned",
                   context.allowTF32CuBLAS() ? "tf32" : "exact",
                   context.deterministicAlgorithms() ? "deterministic" : "free"));
  return nullptr;
}

at::Tensor scatter_reduce(const at::Tensor& data, std::int64_t axis, const at::Tensor& indices,
                          const at::Tensor& updates, std::string_view reduction, bool with_data) {
  if (reduction == "prod") at::globalContext().alertNotDeterministic("scatter_reduce_cuda_prod_");
  const Launch launch("aten::scatter_reduce", data.device());
  return launch.on_device(launch.on_host(data).scatter_reduce(axis, launch.on_host(indices),
                                                              launch.on_host(updates), reduction, with_data));
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("scatter_reduce.two", scatter_reduce);
  if (setting("LOG_MATMULS", 0) != 0)
    at::addGlobalCallback(at::RecordFunctionCallback(note_matmul).needsInputs(true));
}

}  // namespace
}  // namespace shardrun::simulated
