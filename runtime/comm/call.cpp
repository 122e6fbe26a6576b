#include "runtime/comm/call.h"

#include <array>

#include "runtime/base/error.h"

namespace shardrun::comm {

void Call::follow(const Call& previous) {
  constexpr std::uint64_t kFnvPrime = 0x100000001b3;
  sequence = previous.sequence + 1;
  history = previous.history;
  for (const auto field :
       {static_cast<std::uint64_t>(previous.kind), static_cast<std::uint64_t>(previous.dtype),
        static_cast<std::uint64_t>(previous.numel)}) {
    history = (history ^ field) * kFnvPrime;
  }
}

std::string Call::describe() const {
  constexpr std::array kNames{"all_gather",       "reduce_scatter",  "all_reduce (sum)", "all_reduce (min)",
                              "all_reduce (max)", "all_reduce (or)", "all_to_all"};
  return fmt::format("call {}, {} of {} x {}", sequence, kNames.at(static_cast<std::size_t>(kind)), numel,
                     c10::toString(dtype));
}

void check_agreement(const Call& ours, int rank, const Call& theirs, int peer) {
  if (ours.kind != theirs.kind || ours.dtype != theirs.dtype || ours.numel != theirs.numel ||
      ours.sequence != theirs.sequence) {
    throw Error("the ranks made different collective calls: rank {} is in {}, and rank {} in {}", rank,
                ours.describe(), peer, theirs.describe());
  }
  if (ours.history != theirs.history) {
    throw Error("the ranks made different collective calls: ranks {} and {} differed before {}", rank, peer,
                ours.describe());
  }
}

}  // namespace shardrun::comm
