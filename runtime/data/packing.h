#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/data/cache/row_file.h"

namespace shardrun::data {

/// Writes rows in bins of at most `capacity` tokens, by best fit in order of decreasing length. As in TRL, it
/// packs a thousand rows at a time, and so makes the same bins. A longer row gets a bin to itself.
class Packer {
 public:
  /// `writer` must outlive it.
  Packer(RowWriter& writer, std::int64_t capacity) : writer_(writer), capacity_(capacity) {}

  void add(const Row& row);
  /// Writes the last bins, and returns a line on how full they all are.
  std::string finish();

 private:
  void flush();

  RowWriter& writer_;
  std::int64_t capacity_;
  std::int64_t rows_ = 0;
  std::int64_t bins_ = 0;
  std::int64_t tokens_ = 0;
  std::vector<Row> waiting_;
};

}  // namespace shardrun::data
