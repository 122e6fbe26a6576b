#pragma once

#include <cstdint>
#include <memory>

#include "runtime/data/cache/row_file.h"
#include "runtime/data/dataset.h"

namespace shardrun::data {

struct Collation {
  std::int64_t pad_id = 0;
  /// Shorter batches are padded to it.
  std::int64_t min_length = 0;
  double mask_probability = 0;
  bool labelled = true;
};

/// A data set that pads and labels the rows of each batch as it is asked for.
std::unique_ptr<Dataset> collate(std::shared_ptr<const RowFile> file, const Part& part,
                                 const Collation& collation);

}  // namespace shardrun::data
