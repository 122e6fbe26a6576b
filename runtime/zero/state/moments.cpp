#include "runtime/zero/state/moments.h"

#include <algorithm>

#include <ATen/ops/empty.h>

#include "runtime/config/hyperparameters.h"
#include "runtime/ops/backend.h"

namespace shardrun::zero {
namespace {

using kernels::QuantisedBlock;
using optim::Method;

// So no block crosses the boundary of a shard, and the blocks are the same at any world size.
static_assert(Layout::kAlignment == QuantisedBlock::kNumel);

std::int64_t in_whole_blocks(std::int64_t numel) {
  return QuantisedBlock::count(numel) * QuantisedBlock::kNumel;
}

}  // namespace

Method method_of(const config::OptimizerConfig& optimizer, const Parameter& parameter) {
  if (parameter.tensor.is_complex()) return Method::kElementwise;
  return optim::method_for(optimizer, {parameter.name, parameter.shape()}, parameter.in_head);
}

std::int64_t Moments::bytes(std::span<const Parameter> parameters, const Layout& layout,
                            const config::OptimizerConfig& optimizer) {
  const auto bytes_of = [&](Method method, std::int64_t numel) {
    if (method == Method::kQuantised) return 4 * QuantisedBlock::count(numel) * QuantisedBlock::kWords;
    return 4 * numel * std::ssize(optim::moment_names(optimizer, method));
  };
  if (config::optimizer_of(optimizer.kind).method == Method::kElementwise)
    return bytes_of(Method::kElementwise, layout.numel());
  std::int64_t total = 0;
  for (const Parameter& parameter : parameters) {
    if (!parameter.frozen())
      total += bytes_of(method_of(optimizer, parameter), in_whole_blocks(parameter.numel()));
  }
  return total;
}

Moments::Moments(Context& context, const config::OptimizerConfig& optimizer)
    : context_(context), places_(context.parameters.size()) {
  groups_.push_back({Method::kElementwise, optim::moment_names(optimizer, Method::kElementwise)});
  const Method special = config::optimizer_of(optimizer.kind).method;
  if (special == Method::kElementwise) {
    groups_.front().numel = context.layout.numel() / context.owned.count;
    return;
  }
  groups_.push_back({special, optim::moment_names(optimizer, special)});
  for (int i = 0; i < std::ssize(places_); ++i) {
    places_[i].group = method_of(optimizer, context.parameters[i]) == special ? 1 : 0;
    if (context.layout.frozen(i)) continue;
    const Piece piece = context.layout.piece(i, context.owned);
    std::int64_t& end = groups_[places_[i].group].numel;
    places_[i].shift = end - piece.position;
    end += in_whole_blocks(piece.numel);
  }
}

void Moments::allocate(const std::function<offload::StateArray*(std::int64_t, at::ScalarType)>& make) {
  for (Group& group : groups_) {
    if (group.method == Method::kQuantised) {
      group.arrays = {make(QuantisedBlock::count(group.numel) * QuantisedBlock::kWords, at::kInt)};
    } else {
      while (group.arrays.size() < group.names.size()) group.arrays.push_back(make(group.numel, at::kFloat));
    }
  }
}

int Moments::index_of(int parameter, const std::string& slot) const {
  return static_cast<int>(std::ranges::find(names(parameter), slot) - names(parameter).begin());
}

bool Moments::has(int parameter, const std::string& slot) const {
  return !context_.layout.frozen(parameter) && index_of(parameter, slot) < std::ssize(names(parameter));
}

std::vector<Chunk> Moments::chunks(std::int64_t max_numel) const {
  std::vector<Chunk> with_padding = context_.layout.chunks(context_.owned, max_numel);
  if (follows_masters()) return with_padding;
  std::vector<Chunk> by_piece;
  for (const Chunk& chunk : with_padding) {
    for (const Piece& piece : chunk.pieces) by_piece.push_back({piece.position, piece.numel, {piece}});
  }
  return by_piece;
}

const Moments::Group& Moments::group_of(const Chunk& chunk) const {
  return follows_masters() ? groups_.front() : group_of(chunk.pieces.front().parameter);
}

offload::Range Moments::range(const Chunk& chunk) const {
  return follows_masters() ? offload::Range{chunk.position, chunk.numel} : range(chunk.pieces.front());
}

offload::Range Moments::range(const Piece& part) const {
  const std::int64_t begin = part.position + places_[part.parameter].shift;
  if (group_of(part.parameter).method != Method::kQuantised) return {begin, part.numel};
  const std::int64_t first = begin / QuantisedBlock::kNumel;
  return {first * QuantisedBlock::kWords,
          (QuantisedBlock::count(begin + part.numel) - first) * QuantisedBlock::kWords};
}

at::Tensor Moments::load(const Piece& part, const std::string& slot) const {
  const Group& group = group_of(part.parameter);
  const int index = index_of(part.parameter, slot);
  if (part.numel == 0) return at::empty({0}, at::kFloat);
  if (group.method != Method::kQuantised) return group.arrays[index]->load(range(part));

  at::Tensor words = group.arrays.front()->load(range(part));
  // A checkpoint's thread must not hold up the kernels that the training thread enqueues.
  if (!words.is_cpu()) context_.staging.on_copy_stream([&] { words = words.cpu(); });
  const std::int64_t blocks = words.numel() / QuantisedBlock::kWords;
  const at::Tensor values = at::empty({blocks * QuantisedBlock::kNumel}, at::kFloat);
  ops::cpu_kernels().decode_moment(static_cast<const QuantisedBlock*>(words.const_data_ptr()), blocks, index,
                                   values.mutable_data_ptr<float>());
  return values.narrow(0, part.begin % QuantisedBlock::kNumel, part.numel);
}

void Moments::store(const Piece& part, const std::string& slot, const at::Tensor& values) {
  if (part.numel == 0) return;
  const Group& group = group_of(part.parameter);
  const int index = index_of(part.parameter, slot);
  const bool quantised = group.method == Method::kQuantised;
  offload::StateArray& array = *group.arrays[quantised ? 0 : index];
  // A block also holds the other moment, so it is read first.
  const at::Tensor target = quantised ? array.load(range(part)) : array.blank(range(part));
  at::Tensor source = values;
  if (quantised) {
    const at::Tensor plain = values.to(at::kCPU, at::kFloat).contiguous();
    source = target.cpu();
    ops::cpu_kernels().encode_moment(plain.const_data_ptr<float>(), part.numel, index,
                                     static_cast<QuantisedBlock*>(source.data_ptr()));
  }
  if (target.const_data_ptr() != source.const_data_ptr()) target.copy_(source);
  array.store(range(part), target);
}

}  // namespace shardrun::zero
