#include "runtime/zero/state/piece_gather.h"

#include <algorithm>
#include <vector>

#include <ATen/ops/empty.h>

namespace shardrun::zero {

at::Tensor gather_pieces(const Context& context, const Layout& layout, int parameter,
                         const at::Tensor& piece) {
  const int count = context.owned.count;
  const at::TensorOptions options = context.options(at::kFloat);
  at::Tensor whole = at::empty({layout.placements()[parameter].numel}, options);
  if (count == 1 || whole.numel() == 0) return whole.copy_(piece);

  std::vector<Piece> pieces(count);
  for (int rank = 0; rank < count; ++rank) pieces[rank] = layout.piece(parameter, {rank, count});
  // All ranks send as much as the longest piece, which is never more than their shard of the unit.
  const std::int64_t longest = std::ranges::max(pieces, {}, &Piece::numel).numel;
  const at::Tensor message = at::empty({count, longest}, options);
  const at::Tensor own = message.select(0, context.owned.index);
  own.narrow(0, 0, piece.numel()).copy_(piece);
  context.collectives.all_gather(own, message.view(-1))->wait();
  for (int rank = 0; rank < count; ++rank) {
    const Piece& part = pieces[rank];
    whole.narrow(0, part.begin, part.numel).copy_(message.select(0, rank).narrow(0, 0, part.numel));
  }
  return whole;
}

}  // namespace shardrun::zero
