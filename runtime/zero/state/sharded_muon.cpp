#include "runtime/zero/state/sharded_muon.h"

#include <algorithm>
#include <iterator>
#include <memory>
#include <utility>

#include <ATen/ops/empty.h>

#include "runtime/optim/newton_schulz.h"
#include "runtime/optim/update.h"

namespace shardrun::zero {
namespace {

/// Small matrices share a wave up to this size, to save collectives and launches.
std::int64_t least_budget(const config::ZeroConfig& zero, bool on_gpu) {
  return std::min<std::int64_t>(zero.max_unit_numel, on_gpu ? 1 << 25 : 1 << 20);
}

Matrix first_matrix(const Parameter& parameter, int index) {
  return {.parameter = index, .rows = parameter.tensor.size(-2), .columns = parameter.tensor.size(-1)};
}

void finish(const std::unique_ptr<comm::Work>& collective) { collective->wait(); }

}  // namespace

std::int64_t ShardedMuon::buffer_bytes(std::span<const Parameter> parameters,
                                       const config::EngineConfig& config, int world_size, bool on_gpu) {
  std::int64_t total = 0;
  std::int64_t budget = least_budget(config.zero, on_gpu);
  for (const Parameter& parameter : parameters) {
    if (parameter.frozen() || method_of(config.optimizer, parameter) != optim::Method::kOrthogonal) continue;
    total += parameter.numel();
    budget = std::max(budget, first_matrix(parameter, 0).numel());
  }
  // In bf16 copies of a rank's matrices: the directions and messages, and the terms of an iteration, one of
  // which a CPU widens.
  const std::int64_t messages = config.zero.stage == 0 || world_size == 1 ? world_size : 4;
  return 2 * (messages + (on_gpu ? 4 : 6)) * std::min(budget, total);
}

ShardedMuon::ShardedMuon(Context& context, const config::ZeroConfig& zero, const StateArrays& arrays,
                         std::int64_t chunk_numel)
    : context_(context),
      arrays_(arrays),
      chunk_numel_(chunk_numel),
      least_budget_(least_budget(zero, !context.device.is_cpu())) {
  for (int i = 0; i < std::ssize(context.parameters); ++i) {
    if (!context.layout.frozen(i) && arrays.moments.group_of(i).method == optim::Method::kOrthogonal)
      parameters_.push_back(i);
  }
}

void ShardedMuon::update(Groups groups, std::span<const std::int64_t> counts, float gradient_scale) {
  plan(counts);
  for (const Wave& wave : waves_) {
    const Directions layout = lay_out(wave);
    const at::Tensor directions =
        at::empty({layout.numel}, at::TensorOptions(at::kBFloat16).device(arrays_.optimizer_device));
    advance(layout, groups, gradient_scale, directions);
    // An offloaded optimizer leaves the matmuls to the GPU, which is far faster at them.
    const at::Tensor on_device = directions.to(context_.device);
    if (sharded()) {
      orthogonalise_on_owners(wave, layout, groups, on_device);
    } else {
      orthogonalise_replicas(wave, groups, on_device);
    }
    if (!on_device.is_same(directions)) directions.copy_(on_device);
    apply(layout, groups, directions);
  }
  context_.staging.drain();
}

void ShardedMuon::plan(std::span<const std::int64_t> counts) {
  std::vector<int> wanted;
  std::ranges::copy_if(parameters_, std::back_inserter(wanted), [&](int one) { return counts[one] > 0; });
  if (wanted == planned_) return;
  std::vector<Matrix> matrices;
  std::int64_t budget = least_budget_;
  for (const int index : wanted) {
    const Parameter& parameter = context_.parameters[index];
    Matrix matrix = first_matrix(parameter, index);
    budget = std::max(budget, matrix.numel());
    for (; matrix.begin < parameter.numel(); matrix.begin += matrix.numel()) matrices.push_back(matrix);
  }
  waves_ = plan_waves(matrices, context_.layout, context_.shard.count, context_.owned.count, budget);
  planned_ = std::move(wanted);
}

ShardedMuon::Directions ShardedMuon::lay_out(const Wave& wave) const {
  Directions layout;
  for (const std::vector<Matrix>& owned : wave.owned) {
    std::int64_t length = 0;
    for (const Matrix& matrix : owned) {
      const Piece whole = matrix.piece(context_.layout, context_.owned);
      for (std::int64_t done = 0; done < whole.numel;) {
        const std::int64_t numel = std::min(chunk_numel_, whole.numel - done);
        const Piece piece{whole.parameter, whole.begin + done, numel, whole.position + done};
        layout.parts.push_back({&matrix, piece, layout.numel + length});
        done += numel;
        length += numel;
      }
    }
    layout.numel += layout.lengths.emplace_back(sharded() ? length : wave.longest);
  }
  return layout;
}

void ShardedMuon::advance(const Directions& layout, Groups groups, float gradient_scale,
                          const at::Tensor& directions) {
  Staging& staging = context_.staging;
  const c10::Device device = arrays_.optimizer_device;
  for (auto part = layout.parts.begin(); part != layout.parts.end(); ++part) {
    const Piece& piece = part->piece;
    offload::StateArray& momentum = *arrays_.moments.group_of(piece.parameter).arrays.front();
    const optim::Segment segment{
        .gradient = staging.fetch(*arrays_.gradient, {piece.position, piece.numel}, device),
        .moments = {staging.fetch(momentum, arrays_.moments.range(piece), device)}};
    if (const auto next = std::next(part); next != layout.parts.end()) {
      arrays_.gradient->prefetch({next->piece.position, next->piece.numel});
      momentum.prefetch(arrays_.moments.range(next->piece));
    }
    optim::muon_direction(groups[context_.parameters[piece.parameter].group],
                          {.gradient_scale = gradient_scale}, segment,
                          directions.narrow(0, part->offset, piece.numel));
    staging.put_back(momentum, arrays_.moments.range(piece), segment.moments.front());
  }
}

void ShardedMuon::orthogonalise_on_owners(const Wave& wave, const Directions& layout, Groups groups,
                                          const at::Tensor& directions) {
  const std::vector<Matrix>& owned = wave.owned[context_.shard.index];
  std::int64_t numel = 0;
  for (const Matrix& matrix : owned) numel += matrix.numel();
  comm::Exchange exchange{
      .from = directions, .to = at::empty({numel}, directions.options()), .sends = layout.lengths};
  const at::Tensor matrices = at::empty({numel}, directions.options());

  // The messages come rank by rank. Each pair is one piece there, and the same piece in its matrix.
  std::vector<std::pair<at::Tensor, at::Tensor>> pieces;
  std::int64_t in_messages = 0;
  for (int rank = 0; rank < context_.owned.count; ++rank) {
    std::int64_t& received = exchange.receives.emplace_back(0);
    std::int64_t start = 0;
    for (const Matrix& matrix : owned) {
      const Piece piece = matrix.piece(context_.layout, {rank, context_.owned.count});
      if (piece.numel > 0) {
        pieces.emplace_back(exchange.to.narrow(0, in_messages, piece.numel),
                            matrices.narrow(0, start + piece.begin - matrix.begin, piece.numel));
      }
      in_messages += piece.numel;
      received += piece.numel;
      start += matrix.numel();
    }
  }

  finish(context_.collectives.all_to_all(exchange, wave.longest));
  for (const auto& [in_message, in_matrix] : pieces) in_matrix.copy_(in_message);
  orthogonalise_owned(wave, groups, matrices);
  for (const auto& [in_message, in_matrix] : pieces) in_message.copy_(in_matrix);
  std::swap(exchange.from, exchange.to);
  std::swap(exchange.sends, exchange.receives);
  finish(context_.collectives.all_to_all(exchange, wave.longest));
}

void ShardedMuon::orthogonalise_replicas(const Wave& wave, Groups groups, const at::Tensor& directions) {
  const at::Tensor own = directions.narrow(0, context_.shard.index * wave.longest, wave.longest);
  orthogonalise_owned(wave, groups, own);
  if (context_.shard.count > 1) finish(context_.collectives.all_gather(own, directions));
}

/// Neighbours of one shape and group are one batch.
void ShardedMuon::orthogonalise_owned(const Wave& wave, Groups groups, const at::Tensor& matrices) const {
  const std::vector<Matrix>& owned = wave.owned[context_.shard.index];
  const auto group_of = [&](const Matrix& matrix) { return context_.parameters[matrix.parameter].group; };
  std::int64_t begin = 0;
  for (auto first = owned.begin(); first != owned.end();) {
    const auto end = std::find_if(first, owned.end(), [&](const Matrix& other) {
      return other.rows != first->rows || other.columns != first->columns ||
             group_of(other) != group_of(*first);
    });
    const at::Tensor batch = matrices.narrow(0, begin, (end - first) * first->numel());
    optim::orthogonalise(groups[group_of(*first)], batch.view({-1, first->rows, first->columns}));
    begin += batch.numel();
    first = end;
  }
}

void ShardedMuon::apply(const Directions& layout, Groups groups, const at::Tensor& directions) {
  Staging& staging = context_.staging;
  const c10::Device device = arrays_.optimizer_device;
  for (auto part = layout.parts.begin(); part != layout.parts.end(); ++part) {
    const offload::Range range{part->piece.position, part->piece.numel};
    optim::Segment segment{.master = staging.fetch(*arrays_.master, range, device)};
    if (arrays_.compute != nullptr)
      segment.compute = staging.blank(*arrays_.compute, range, context_.dtype, device);
    if (const auto next = std::next(part); next != layout.parts.end())
      arrays_.master->prefetch({next->piece.position, next->piece.numel});
    optim::muon_update(groups[context_.parameters[part->piece.parameter].group],
                       {.rows = part->matrix->rows, .columns = part->matrix->columns}, segment,
                       directions.narrow(0, part->offset, range.numel));
    staging.put_back(*arrays_.master, range, segment.master);
    if (arrays_.compute != nullptr) staging.put_back(*arrays_.compute, range, segment.compute);
  }
}

}  // namespace shardrun::zero
