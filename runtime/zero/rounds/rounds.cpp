#include "runtime/zero/rounds/rounds.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include <unistd.h>

#include "runtime/base/error.h"
#include "runtime/comm/collectives.h"
#include "runtime/zero/rounds/plain_mode.h"

namespace shardrun::zero {
namespace {

// A post is one integer, which sorts by kind, seat, index and rank.
constexpr int kRankBits = 20;
constexpr int kIndexBits = 26;
constexpr int kSeatBits = 13;
constexpr int kLastIndex = (1 << kIndexBits) - 1;

constexpr int kWholeWorld = 0;
constexpr int kPartOfWorld = 1;

int forward_index(int unit, bool rows) { return 2 * unit + (rows ? 1 : 0); }

/// The backward pass takes units from the last to the first, and gathers each before it reduces it.
int backward_index(int unit, bool reduction) { return kLastIndex - 2 * unit - (reduction ? 0 : 1); }

int take_bits(std::int64_t& bits, int count) {
  return static_cast<int>(std::exchange(bits, bits >> count) & ((std::int64_t{1} << count) - 1));
}

}  // namespace

Rounds::Seat::Seat(Rounds& rounds, Services services) : rounds_(rounds) {
  while (rounds.services_.contains(number_)) ++number_;
  if (number_ >> kSeatBits != 0) throw Error("{} engines are alive at once; close some", number_);
  rounds.services_[number_] = std::move(services);
}

Rounds::Seat::~Seat() { rounds_.services_.erase(number_); }

void Rounds::Seat::gather(int unit, std::string_view name) {
  rounds_.serve_until(rounds_.backward() ? Need{Kind::kBackward, number_, backward_index(unit, false)}
                                         : Need{Kind::kForward, number_, forward_index(unit, false)},
                      name);
}

void Rounds::Seat::gather_rows(int unit, std::string_view name) {
  rounds_.serve_until({Kind::kForward, number_, forward_index(unit, true)}, name);
}

void Rounds::Seat::reduce(int unit) {
  rounds_.serve_until({Kind::kBackward, number_, backward_index(unit, true)});
}

void Rounds::Seat::reduce_rows(int unit) { rounds_.serve_until({Kind::kRows, number_, unit}); }

void Rounds::Seat::end_pass() { rounds_.serve_until({Kind::kEndOfPass, number_}); }

void Rounds::Seat::write(int parameter, std::string_view name) {
  rounds_.serve_until({Kind::kWrite, number_, parameter}, name);
}

void Rounds::Seat::meet(Meeting meeting) {
  rounds_.serve_until({Kind::kMeeting, number_, static_cast<int>(meeting)});
}

Rounds::Rounds(comm::Collectives& collectives) : collectives_(collectives), process_(::getpid()) {}

void Rounds::meet(Meeting meeting) { serve_until({Kind::kMeeting, 0, static_cast<int>(meeting)}); }

void Rounds::await_party(const ForeignCall& call) {
  const bool all = !call.message && call.party_size == collectives_.world_size();
  serve_until({Kind::kForeign, 0, all ? kWholeWorld : kPartOfWorld}, {}, call);
}

std::string Rounds::describe(const Post& post) {
  constexpr std::array kDoings{"creating an engine",   "in step()",
                               "in zero_grad()",       "reading whole parameters",
                               "setting a parameter",  "saving a checkpoint",
                               "loading a checkpoint", "at a barrier",
                               "closing an engine",    "exiting"};
  const Need& need = post.need;
  if (need.kind == Kind::kForeign) return fmt::format("rank {} is in a collective of its own", post.rank);
  return fmt::format("rank {} is {}{}", post.rank, kDoings.at(need.index),
                     need.seat > 1 ? fmt::format(" of engine {}", need.seat) : "");
}

Rounds::Round Rounds::exchange(const Need& need, std::string_view name) {
  auto mine = static_cast<std::int64_t>(need.kind);
  mine = (((mine << kSeatBits | need.seat) << kIndexBits | need.index) << kRankBits) | collectives_.rank();
  std::array bounds{mine, -mine};
  try {
    collectives_.all_reduce(std::span(bounds), comm::Reduction::kMin);
  } catch (const PeerError& error) {
    if (name.empty()) throw;
    throw PeerError("{}, while rank {} waited for the parameter {}", error.what(), collectives_.rank(), name);
  }
  const auto unpack = [](std::int64_t bits) {
    const int rank = take_bits(bits, kRankBits);
    const int index = take_bits(bits, kIndexBits);
    const int seat = take_bits(bits, kSeatBits);
    return Post{{static_cast<Kind>(bits), seat, index}, rank};
  };
  return {unpack(bounds[0]), unpack(-bounds[1])};
}

void Rounds::serve_until(const Need& need, std::string_view name, const ForeignCall& call) {
  if (::getpid() != process_) {
    throw Error("a forked process, such as a data loader's, cannot use a sharded model; give it copies");
  }
  const PlainMode plain;
  while (true) {
    const Round round = exchange(need, name);
    const Need& earliest = round.earliest.need;
    if (earliest.kind == Kind::kForeign) {
      if (party_is_complete(round, call)) return;
      continue;
    }
    if (earliest.kind == Kind::kMeeting && earliest != round.latest.need) {
      throw Error("{} while {}; every rank must make that call", describe(round.earliest),
                  describe(round.latest));
    }
    if (earliest.kind != Kind::kMeeting) serve(earliest);
    if (earliest == need) return;
  }
}

void Rounds::serve(const Need& need) {
  const Services& services = services_.at(need.seat);
  if (need.kind == Kind::kForward)
    (need.index % 2 == 0 ? services.gather : services.gather_rows)(need.index / 2);
  if (need.kind == Kind::kRows) services.reduce_rows(need.index);
  if (need.kind == Kind::kEndOfPass) services.end_pass();
  if (need.kind == Kind::kWrite) services.write(need.index);
  if (need.kind == Kind::kBackward) {
    const int back = kLastIndex - need.index;
    (back % 2 == 0 ? services.reduce : services.gather)(back / 2);
  }
}

bool Rounds::party_is_complete(const Round& round, const ForeignCall& call) {
  if (round.latest.need == Need{Kind::kForeign, 0, kWholeWorld}) return true;

  // A ticket holds the party, whether it is a message, and its size. A rank at a meeting has none.
  constexpr std::int64_t kMessageBit = std::int64_t{1} << kRankBits;
  std::vector<std::int64_t> tickets(collectives_.world_size());
  std::int64_t& mine = tickets[collectives_.rank()];
  mine = static_cast<std::int64_t>(call.party >> (kRankBits + 2) << (kRankBits + 1)) |
         (call.message ? kMessageBit : 0) | call.party_size;
  collectives_.all_reduce(std::span(tickets), comm::Reduction::kSum);

  std::map<std::int64_t, std::int64_t> present;
  for (const std::int64_t ticket : tickets) ++present[ticket];
  const auto complete = [&](std::int64_t ticket) { return present[ticket] == ticket % kMessageBit; };
  if (std::ranges::any_of(tickets, complete)) return complete(mine);
  // Ranks in a ring each start a send that nobody is yet receiving.
  const auto is_message = [](std::int64_t ticket) { return (ticket & kMessageBit) != 0; };
  if (std::ranges::any_of(tickets, is_message)) return is_message(mine);
  if (round.latest.need.kind == Kind::kForeign) return true;
  throw Error("{} while {}, so neither can go on", describe(round.earliest), describe(round.latest));
}

}  // namespace shardrun::zero
