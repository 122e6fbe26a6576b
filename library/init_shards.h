#pragma once

namespace shardrun::library {

/// Frees the shards of zero.Init whose tensors every rank has dropped. Every rank calls it.
void free_unused_init_shards();

}  // namespace shardrun::library
