#include <ATen/ops/arange.h>

#include "runtime/onnx/operators/call.h"
#include "runtime/onnx/operators/fused.h"
#include "runtime/zero/dispatch/embedding.h"

namespace shardrun::onnx {
namespace {

at::Tensor positions(std::int64_t count, const at::Tensor& like) {
  return at::arange(count, like.options().dtype(c10::kLong));
}

at::Tensor look_up(const at::Tensor& embedding, const at::Tensor& keys, std::int64_t padding_row) {
  const at::Tensor host = keys.to(c10::kCPU, c10::kLong).contiguous();
  return zero::look_up(embedding, {.keys = std::span(host.const_data_ptr<std::int64_t>(), host.numel()),
                                   .shape = host.sizes(),
                                   .padding_row = padding_row});
}

at::Tensor gather(const Call& call) {
  const at::Tensor& data = call[0];
  const std::int64_t axis = call.axis(0);
  if (call[1].dim() == 0 && call[1].is_cpu() && !data.is_floating_point()) {
    return data.select(axis, call[1].item<std::int64_t>());
  }
  const at::Tensor keys = wrap_indices(call[1], data.size(axis)).reshape({-1});
  Shape shape = data.sizes().vec();
  shape.insert(shape.erase(shape.begin() + axis), call[1].sizes().begin(), call[1].sizes().end());
  if (call.mode.trial && keys.numel() > 0 && keys.max().item<std::int64_t>() >= data.size(axis)) {
    throw NodeError("it looks up entry {} of a tensor that has {}", keys.max().item<std::int64_t>(),
                    data.size(axis));
  }
  // A lookup would first make a trial's embedding whole.
  if (call.mode.trial && data.is_floating_point() && data.dim() == 2 && data.stride(0) == 0)
    return data.new_zeros(shape);
  const std::int64_t padding_row = call.node.integer("padding_row", -1);
  // A lookup reads its keys on the host. That wait for a GPU pays only for a parameter.
  const bool is_embedding = axis == 0 && data.dim() == 2 && data.requires_grad() &&
                            (data.is_leaf() || keys.is_cpu() || padding_row >= 0);
  return (is_embedding ? look_up(data, keys, padding_row) : data.index_select(axis, keys)).reshape(shape);
}

at::Tensor gather_elements(const Call& call) {
  const std::int64_t axis = call.axis(0);
  return call[0].gather(axis, wrap_indices(call[1], call[0].size(axis)));
}

/// Each tuple along the last axis of `indices` as one index into as many axes of `data`, from `first` on.
at::Tensor flat_indices(const at::Tensor& data, const at::Tensor& indices, std::int64_t first) {
  at::Tensor flat = indices.new_zeros(indices.sizes().slice(0, indices.dim() - 1), c10::kLong);
  for (std::int64_t i = 0; i < indices.size(-1); ++i) {
    const std::int64_t size = data.size(first + i);
    const at::Tensor along = wrap_indices(indices.select(-1, i), size);
    if (along.is_cpu() && along.ge(size).logical_or(along.lt(0)).any().item<bool>()) {
      throw NodeError("an index is outside axis {}, which has {} entries", first + i, size);
    }
    flat = flat.mul(size).add(along);
  }
  return flat;
}

at::Tensor gather_nd(const Call& call) {
  const at::Tensor& data = call[0];
  const at::Tensor& indices = call[1];
  const std::int64_t batch_axes = wrap_axis(call.node.integer("batch_dims", 0), data.dim());
  const std::int64_t depth = indices.size(-1);
  const at::Tensor within = flat_indices(data, indices, batch_axes);
  const std::int64_t batches = c10::multiply_integers(data.sizes().slice(0, batch_axes));
  const at::Tensor starts =
      positions(batches, data).mul(c10::multiply_integers(data.sizes().slice(batch_axes, depth)));
  Shape shape = within.sizes().vec();
  shape.insert(shape.end(), data.sizes().begin() + batch_axes + depth, data.sizes().end());
  const at::Tensor keys = within.reshape({batches, -1}).add(starts.unsqueeze(1)).flatten();
  return data.flatten(0, batch_axes + depth - 1).index_select(0, keys).reshape(shape);
}

at::Tensor scatter(const Call& call, const at::Tensor& data, std::int64_t axis, const at::Tensor& indices,
                   const at::Tensor& updates) {
  const std::string reduction = call.text("reduction", "none");
  const Tensors both = alike({data, updates});
  if (reduction == "none") return both[0].scatter(axis, indices, both[1]);
  const std::string name = reduction == "add" ? "sum" : reduction == "mul" ? "prod" : "a" + reduction;
  return wide(data).scatter_reduce(axis, indices, wide(updates), name);
}

at::Tensor scatter_elements(const Call& call) {
  const std::int64_t axis = call.axis(0);
  return scatter(call, call[0], axis, wrap_indices(call[1], call[0].size(axis)), call[2]);
}

at::Tensor scatter_nd(const Call& call) {
  const at::Tensor& data = call[0];
  const at::Tensor keys = flat_indices(data, call[1], 0).reshape({-1, 1});
  const std::int64_t width = c10::multiply_integers(data.sizes().slice(call[1].size(-1)));
  const Shape shape{keys.size(0), width};
  return scatter(call, data.reshape({-1, width}), 0, keys.expand(shape), call[2].reshape(shape))
      .reshape(data.sizes());
}

at::Tensor compress(const Call& call) {
  const at::Tensor kept = call[1].nonzero().flatten();
  return call.node.find("axis") == nullptr ? call[0].flatten().index_select(0, kept)
                                           : call[0].index_select(call.axis(0), kept);
}

at::Tensor one_hot(const Call& call) {
  const auto depth = call[1].item<std::int64_t>();
  const at::Tensor hot = wrap_indices(call[0], depth).unsqueeze(-1).eq(positions(depth, call[0]));
  return call[2].select(0, 1).where(hot, call[2].select(0, 0)).movedim(-1, call.node.integer("axis", -1));
}

/// Of equal elements the first wins, which topk() does not promise.
Tensors top_k(const Call& call) {
  const std::int64_t axis = call.axis(-1);
  const std::int64_t count = call.list("k", 1).at(0);
  const auto [values, indices] = call[0].sort(std::optional(true), axis, call.flag("largest", true));
  return {values.narrow(axis, 0, count), indices.narrow(axis, 0, count)};
}

at::Tensor reverse_sequence(const Call& call) {
  const bool time_first = call.node.integer("time_axis", 0) == 0;
  const at::Tensor data = time_first ? call[0] : call[0].transpose(0, 1);
  const at::Tensor times = positions(data.size(0), data).unsqueeze(1);
  at::Tensor sources = call[1].sub(times).sub(1).where(times.lt(call[1]), times);
  while (sources.dim() < data.dim()) sources = sources.unsqueeze(-1);
  const at::Tensor result = data.gather(0, sources.expand(data.sizes()));
  return time_first ? result : result.transpose(0, 1);
}

/// Some rows of a tensor, counted over all its axes but the last.
at::Tensor pick(const Call& call) {
  return (call[0].dim() == 1 ? call[0].unsqueeze(1) : call[0].flatten(0, -2)).index_select(0, call[1]);
}

constexpr Operator kIndexingOperators[] = {
    {"Compress", compress},
    {"Gather", gather},
    {"GatherElements", gather_elements, kKeepsInputs},
    {"GatherND", gather_nd},
    {"NonZero", [](const Call& c) { return c[0].nonzero().t(); }, kDiscrete},
    {"OneHot", one_hot},
    {"ReverseSequence", reverse_sequence},
    {"ScatterElements", scatter_elements},
    {"ScatterND", scatter_nd},
    {"TopK", top_k, kHostArguments},
    {kPick, pick},
};

}  // namespace

std::span<const Operator> indexing_operators() { return kIndexingOperators; }

}  // namespace shardrun::onnx
