#pragma once

#include <cstdint>
#include <vector>

namespace shardrun::data {

/// Which rows each optimizer step takes: a function of the seed and the step alone.
class Sampler {
 public:
  struct Options {
    std::int64_t rows = 0;
    std::int64_t global_batch = 1;
    bool shuffle = true;
    bool drop_last = false;
    std::uint64_t seed = 0;
  };

  /// Throws InputError when the rows do not fill one step.
  explicit Sampler(const Options& options);

  std::int64_t steps_per_epoch() const;
  /// For `step` from 1, counted over all epochs. An epoch's last step may be short.
  std::vector<std::int64_t> rows_of(std::int64_t step);

 private:
  void shuffle_for(std::int64_t epoch);

  Options options_;
  std::int64_t shuffled_epoch_ = -1;
  std::vector<std::int64_t> order_;
};

}  // namespace shardrun::data
