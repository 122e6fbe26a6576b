#include "runtime/data/sampler.h"

#include <algorithm>
#include <numeric>

#include "runtime/base/error.h"
#include "runtime/data/random.h"

namespace shardrun::data {

Sampler::Sampler(const Options& options) : options_(options) {
  if (options.rows < 1 || options.global_batch < 1) {
    throw InputError("cannot take steps of {} samples from {} rows", options.global_batch, options.rows);
  }
  if (steps_per_epoch() == 0) {
    throw InputError(
        "dataloader_drop_last leaves no step: the data has {} rows and a step takes {}; turn it off, or use "
        "a smaller batch",
        options.rows, options.global_batch);
  }
}

std::int64_t Sampler::steps_per_epoch() const {
  const bool short_step = !options_.drop_last && options_.rows % options_.global_batch != 0;
  return options_.rows / options_.global_batch + (short_step ? 1 : 0);
}

std::vector<std::int64_t> Sampler::rows_of(std::int64_t step) {
  if (step < 1) throw Error("steps count from 1, not {}", step);
  const std::int64_t begin = (step - 1) % steps_per_epoch() * options_.global_batch;
  std::vector<std::int64_t> rows(std::min(options_.global_batch, options_.rows - begin));
  if (options_.shuffle) {
    shuffle_for((step - 1) / steps_per_epoch());
    std::copy_n(order_.begin() + begin, rows.size(), rows.begin());
  } else {
    std::iota(rows.begin(), rows.end(), begin);
  }
  return rows;
}

void Sampler::shuffle_for(std::int64_t epoch) {
  if (epoch == shuffled_epoch_) return;
  order_.resize(options_.rows);
  std::iota(order_.begin(), order_.end(), 0);
  Random random(derive_seed(options_.seed, "shuffle", epoch));
  for (std::int64_t i = options_.rows - 1; i > 0; --i) std::swap(order_[i], order_[random.below(i + 1)]);
  shuffled_epoch_ = epoch;
}

}  // namespace shardrun::data
