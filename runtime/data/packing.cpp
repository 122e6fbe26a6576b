#include "runtime/data/packing.h"

#include <algorithm>
#include <functional>
#include <map>

namespace shardrun::data {
namespace {

constexpr std::size_t kRowsPackedTogether = 1000;

}  // namespace

void Packer::add(const Row& row) {
  ++rows_;
  tokens_ += std::min<std::int64_t>(row.length, capacity_);
  waiting_.push_back(row);
  if (waiting_.size() == kRowsPackedTogether) flush();
}

std::string Packer::finish() {
  flush();
  return fmt::format("{} rows are packed into {} samples of up to {} tokens, which are {}% full", rows_,
                     bins_, capacity_, 100 * tokens_ / std::max<std::int64_t>(bins_ * capacity_, 1));
}

void Packer::flush() {
  std::ranges::stable_sort(waiting_, std::greater(), &Row::length);
  std::vector<std::vector<Row>> bins;
  // Of the bins with equal room, the first is the one that has had it longest.
  std::multimap<std::int64_t, std::size_t> by_room;
  for (const Row& row : waiting_) {
    auto best = by_room.lower_bound(row.length);
    if (best == by_room.end()) {
      best = by_room.emplace(capacity_, bins.size());
      bins.emplace_back();
    }
    const auto [room, bin] = *best;
    by_room.erase(best);
    by_room.emplace(room - row.length, bin);
    bins[bin].push_back(row);
  }
  for (const std::vector<Row>& bin : bins) writer_.add_bin(bin);
  bins_ += std::ssize(bins);
  waiting_.clear();
}

}  // namespace shardrun::data
