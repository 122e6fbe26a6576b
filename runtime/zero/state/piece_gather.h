#pragma once

#include "runtime/zero/state/context.h"

namespace shardrun::zero {

/// Gathers one parameter's pieces, as `layout` cuts it, into a new flat fp32 tensor on the device. Every rank
/// calls it with the piece that it owns.
at::Tensor gather_pieces(const Context& context, const Layout& layout, int parameter,
                         const at::Tensor& piece);

}  // namespace shardrun::zero
