#include "library/first_values.h"

#include <ATen/ops/zeros.h>

#include "library/init_shards.h"
#include "library/init_storage.h"
#include "library/process.h"

namespace shardrun::library {
namespace {

bool has_values(const at::Tensor& tensor) { return tensor.defined() && tensor.storage().nbytes() > 0; }

}  // namespace

void fill(zero::Engine& engine, std::vector<at::Tensor> values) {
  Process& all = process();
  std::vector<std::int64_t> known(values.size());
  for (std::size_t i = 0; all.world.rank == 0 && i < values.size(); ++i)
    known[i] = has_values(values[i]) ? 1 : 0;
  all.collectives->all_reduce(std::span(known), comm::Reduction::kSum);
  for (int i = 0; i < std::ssize(values); ++i) {
    at::Tensor own = std::move(values[i]);
    if (known[i] == 0) continue;
    if (InitStorage* storage = InitStorage::of(own)) own = storage->values_of(own);
    // The old shard goes before the engine's is written, so that the two never take memory together.
    free_unused_init_shards();
    engine.write_whole(i, kMasterSlot, has_values(own) ? own : at::zeros(own.sizes(), at::kFloat));
  }
}

}  // namespace shardrun::library
