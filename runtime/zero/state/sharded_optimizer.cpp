#include "runtime/zero/state/sharded_optimizer.h"

#include <algorithm>
#include <limits>

#include <ATen/ops/zeros.h>

#include "runtime/zero/state/bf16_array.h"

namespace shardrun::zero {
namespace {

using config::Offload;

offload::Range range_of(const Chunk& chunk) { return {chunk.position, chunk.numel}; }

/// The part of a chunk's segment from the start of one piece to the end of another.
optim::Segment part_of(const optim::Segment& whole, const Chunk& chunk, const Piece& first,
                       const Piece& last) {
  const auto cut = [&](const at::Tensor& tensor) {
    const std::int64_t numel = last.position + last.numel - first.position;
    return tensor.defined() ? tensor.narrow(0, first.position - chunk.position, numel) : tensor;
  };
  optim::Segment part{
      .master = cut(whole.master), .gradient = cut(whole.gradient), .compute = cut(whole.compute)};
  for (const at::Tensor& moment : whole.moments) part.moments.push_back(cut(moment));
  return part;
}

std::int64_t chunk_numel(const config::EngineConfig& config, c10::Device device) {
  const config::ZeroConfig& zero = config.zero;
  const bool offloaded = zero.offload_optimizer != Offload::kNone || zero.offload_param != Offload::kNone;
  if (offloaded) return StateArrays::kChunkNumel;
  return tiers_for(config).bf16_sums ? Bf16Array::slice_numel(device)
                                     : std::numeric_limits<std::int64_t>::max();
}

}  // namespace

ShardedOptimizer::ShardedOptimizer(Context& context, const config::EngineConfig& config,
                                   const StateArrays& arrays)
    : context_(context),
      arrays_(arrays),
      device_(arrays.optimizer_device),
      chunks_(arrays.moments.chunks(chunk_numel(config, device_))),
      muon_(context, config.zero, arrays, chunk_numel(config, device_)) {
  std::erase_if(chunks_, [&](const Chunk& chunk) {
    return arrays.moments.group_of(chunk).method == optim::Method::kOrthogonal;
  });
}

void ShardedOptimizer::update(std::span<const config::OptimizerConfig> groups,
                              std::span<const std::int64_t> counts, float gradient_scale) {
  // A parameter in no group has no count, so the settings that it gets here are never used.
  const auto group_of = [&](int parameter) -> auto& {
    return groups[std::max(context_.parameters[parameter].group, 0)];
  };
  const auto step_of = [&](int parameter) { return optim::Step{counts[parameter], gradient_scale}; };

  const bool lamb = groups.front().kind == config::OptimizerKind::kLamb;
  std::vector<double> norms;
  if (lamb) {
    norms =
        sum_by_parameter(counts, 2, [&](int parameter, const optim::Segment& part, const at::Tensor& sums) {
          optim::add_lamb_norms(group_of(parameter), step_of(parameter), part, sums);
        });
  }
  // Neighbours with the same settings share one launch.
  const auto differ = [&](const Piece& a, const Piece& b) {
    return lamb || counts[a.parameter] != counts[b.parameter] ||
           &group_of(a.parameter) != &group_of(b.parameter);
  };

  walk(counts, Access::kUpdate, [&](const Chunk& chunk, const optim::Segment& whole) {
    if (arrays_.moments.group_of(chunk).method == optim::Method::kQuantised) {
      const Piece& piece = chunk.pieces.front();
      return optim::update_quantised(group_of(piece.parameter), step_of(piece.parameter), whole,
                                     context_.parameters[piece.parameter].name, piece.begin);
    }
    for (auto first = chunk.pieces.begin(); first != chunk.pieces.end();) {
      const auto last =
          std::min(std::adjacent_find(first, chunk.pieces.end(), differ), chunk.pieces.end() - 1);
      const int parameter = first->parameter;
      optim::Segment part = part_of(whole, chunk, *first, *last);
      // SGD may have a momentum in some groups only.
      part.moments.resize(optim::moment_names(group_of(parameter)).size());
      optim::Step step = step_of(parameter);
      if (lamb) {
        step.trust_ratio =
            optim::trust_ratio(group_of(parameter), norms[2 * parameter], norms[2 * parameter + 1]);
      }
      if (step.count > 0) {
        optim::update(group_of(parameter), step, part);
      } else if (part.compute.defined()) {
        ops::convert(part.master, part.compute);
      }
      first = last + 1;
    }
  });
  muon_.update(groups, counts, gradient_scale);
}

void ShardedOptimizer::walk(std::span<const std::int64_t> counts, Access access, const Visit& visit) {
  const auto wanted = [&](const Chunk& chunk) {
    return std::ranges::any_of(chunk.pieces, [&](const Piece& piece) { return counts[piece.parameter] > 0; });
  };
  Staging& staging = context_.staging;
  const bool writes_compute = access == Access::kUpdate && arrays_.compute != nullptr;

  for (auto next = std::ranges::find_if(chunks_, wanted); next != chunks_.end();) {
    const Chunk& chunk = *next;
    const offload::Range range = range_of(chunk);
    optim::Segment segment{.master = staging.fetch(*arrays_.master, range, device_),
                           .gradient = staging.fetch(*arrays_.gradient, range, device_)};
    const std::vector<offload::StateArray*>& moments = arrays_.moments.group_of(chunk).arrays;
    const offload::Range moment_range = arrays_.moments.range(chunk);
    for (offload::StateArray* moment : moments)
      segment.moments.push_back(staging.fetch(*moment, moment_range, device_));
    // Its padding may be left as garbage: no parameter points there.
    if (writes_compute) segment.compute = staging.blank(*arrays_.compute, range, context_.dtype, device_);
    next = std::find_if(next + 1, chunks_.end(), wanted);
    if (next != chunks_.end()) prefetch(*next);

    visit(chunk, segment);

    if (access == Access::kRead) continue;
    staging.put_back(*arrays_.master, range, segment.master);
    for (std::size_t i = 0; i < segment.moments.size(); ++i) {
      staging.put_back(*moments[i], moment_range, segment.moments[i]);
    }
    if (writes_compute) staging.put_back(*arrays_.compute, range, segment.compute);
  }
  staging.drain();
}

void ShardedOptimizer::prefetch(const Chunk& chunk) {
  arrays_.master->prefetch(range_of(chunk));
  arrays_.gradient->prefetch(range_of(chunk));
  for (offload::StateArray* moment : arrays_.moments.group_of(chunk).arrays)
    moment->prefetch(arrays_.moments.range(chunk));
}

std::vector<double> ShardedOptimizer::sum_by_parameter(
    std::span<const std::int64_t> counts, std::int64_t width,
    const std::function<void(int, const optim::Segment&, const at::Tensor&)>& add) {
  const at::Tensor sums =
      at::zeros({std::ssize(counts), width}, at::TensorOptions(at::kDouble).device(device_));
  walk(counts, Access::kRead, [&](const Chunk& chunk, const optim::Segment& whole) {
    for (const Piece& piece : chunk.pieces) {
      if (counts[piece.parameter] == 0) continue;
      add(piece.parameter, part_of(whole, chunk, piece, piece), sums.select(0, piece.parameter));
    }
  });
  const at::Tensor host = sums.cpu();
  std::vector<double> result(host.const_data_ptr<double>(), host.const_data_ptr<double>() + host.numel());
  if (context_.owned.count > 1) context_.collectives.all_reduce(std::span(result), comm::Reduction::kSum);
  return result;
}

}  // namespace shardrun::zero
