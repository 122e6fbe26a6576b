#include "runtime/zero/rounds/rounds.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include <torch/csrc/autograd/graph_task.h>
#include <unistd.h>

#include "runtime/base/error.h"
#include "runtime/comm/collectives.h"
#include "runtime/zero/rounds/plain_mode.h"
#include "runtime/zero/rounds/user_collectives.h"

namespace shardrun::zero {
namespace {

// A post is one integer, which sorts by kind, engine, index and rank.
constexpr int kRankBits = 20;
constexpr int kIndexBits = 26;
constexpr int kEngineBits = 13;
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

Rounds::Participant::Participant(Rounds& rounds, Services services) : rounds_(rounds) {
  while (rounds.services_.contains(number_)) ++number_;
  if (number_ >> kEngineBits != 0) throw Error("{} engines are alive at once; close some", number_);
  rounds.services_[number_] = std::move(services);
}

Rounds::Participant::~Participant() { rounds_.services_.erase(number_); }

void Rounds::Participant::gather(int unit, std::string_view name) {
  // Another thread's gather must not come late, or this rank would serve reductions before it has its part of
  // them, and the gradient's rounding would depend on timing.
  const bool backward = rounds_.backward() && torch::autograd::get_current_graph_task_id() >= 0;
  rounds_.serve_until(backward ? Need{Kind::kBackward, number_, backward_index(unit, false)}
                               : Need{Kind::kForward, number_, forward_index(unit, false)},
                      name);
}

void Rounds::Participant::gather_rows(int unit, std::string_view name) {
  rounds_.serve_until({Kind::kForward, number_, forward_index(unit, true)}, name);
}

void Rounds::Participant::begin_backward() { rounds_.serve_until({Kind::kBeginBackward, number_}); }

void Rounds::Participant::reduce(int unit) {
  rounds_.serve_until({Kind::kBackward, number_, backward_index(unit, true)});
}

void Rounds::Participant::reduce_rows(int unit) { rounds_.serve_until({Kind::kRows, number_, unit}); }

void Rounds::Participant::end_pass() { rounds_.serve_until({Kind::kEndOfPass, number_}); }

void Rounds::Participant::write(int parameter, std::string_view name) {
  rounds_.serve_until({Kind::kWrite, number_, parameter}, name);
}

void Rounds::Participant::read(int request, bool after_passes, std::string_view name) {
  rounds_.serve_until({after_passes ? Kind::kLateRead : Kind::kRead, number_, request}, name);
}

void Rounds::Participant::barrier(Barrier reason) {
  rounds_.serve_until({Kind::kBarrier, number_, static_cast<int>(reason)});
}

Rounds::Rounds(comm::Collectives& collectives) : collectives_(collectives), process_(::getpid()) {}

void Rounds::barrier(Barrier reason) { serve_until({Kind::kBarrier, 0, static_cast<int>(reason)}); }

void Rounds::wait_for_group(const UserCollective& call) {
  const bool all = !call.point_to_point && call.group_size == collectives_.world_size();
  serve_until({Kind::kUserCollective, 0, all ? kWholeWorld : kPartOfWorld}, {}, call);
}

std::string Rounds::describe(const Post& post) {
  constexpr std::array kDoings{"creating an engine",
                               "in step()",
                               "in zero_grad()",
                               "reading whole parameters",
                               "setting a parameter",
                               "changing a gradient or the optimizer's state",
                               "adding, unfreezing or regrouping parameters",
                               "saving a checkpoint",
                               "loading a checkpoint",
                               "at a barrier",
                               "closing an engine",
                               "exiting"};
  const Need& need = post.need;
  if (need.kind == Kind::kUserCollective)
    return fmt::format("rank {} is in a collective of its own", post.rank);
  return fmt::format("rank {} is {}{}", post.rank, kDoings.at(need.index),
                     need.engine > 1 ? fmt::format(" of engine {}", need.engine) : "");
}

Rounds::Round Rounds::exchange(const Need& need, std::string_view name) {
  auto mine = static_cast<std::int64_t>(need.kind);
  mine =
      (((mine << kEngineBits | need.engine) << kIndexBits | need.index) << kRankBits) | collectives_.rank();
  // With the negated copy, one minimum gives both the earliest post and the latest.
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
    const int engine = take_bits(bits, kEngineBits);
    return Post{{static_cast<Kind>(bits), engine, index}, rank};
  };
  return {unpack(bounds[0]), unpack(-bounds[1])};
}

void Rounds::serve_until(const Need& need, std::string_view name, const UserCollective& call) {
  if (::getpid() != process_) {
    throw Error("a forked process, such as a data loader's, cannot use a sharded model; give it copies");
  }
  if (need.kind == Kind::kEndOfPass || need.kind == Kind::kBarrier) route_this_thread();
  const PlainMode plain;
  while (true) {
    const Round round = exchange(need, name);
    const Need& earliest = round.earliest.need;
    if (earliest.kind == Kind::kUserCollective) {
      if (group_is_complete(round, call)) return;
      continue;
    }
    if (earliest.kind == Kind::kBarrier && earliest != round.latest.need) {
      throw Error("{} while {}; every rank must make that call", describe(round.earliest),
                  describe(round.latest));
    }
    if (earliest.kind != Kind::kBarrier) serve(earliest);
    if (earliest == need) return;
  }
}

void Rounds::serve(const Need& need) {
  const Services& services = services_.at(need.engine);
  // This undoes forward_index() and backward_index().
  if (need.kind == Kind::kForward)
    (need.index % 2 == 0 ? services.gather : services.gather_rows)(need.index / 2);
  if (need.kind == Kind::kRows) services.reduce_rows(need.index);
  if (need.kind == Kind::kEndOfPass) services.end_pass();
  if (need.kind == Kind::kWrite) services.write(need.index);
  if (need.kind == Kind::kRead || need.kind == Kind::kLateRead) services.read(need.index);
  if (need.kind == Kind::kBackward) {
    const int back = kLastIndex - need.index;
    (back % 2 == 0 ? services.reduce : services.gather)(back / 2);
  }
}

bool Rounds::group_is_complete(const Round& round, const UserCollective& call) {
  if (round.latest.need == Need{Kind::kUserCollective, 0, kWholeWorld}) return true;

  // The ranks exchange keys that pack the group, whether the call is point to point, and the group's size. A
  // rank at a barrier has the key 0. A group is complete when as many ranks hold its key as it has members.
  constexpr std::int64_t kMessageBit = std::int64_t{1} << kRankBits;
  std::vector<std::int64_t> keys(collectives_.world_size());
  std::int64_t& mine = keys[collectives_.rank()];
  mine = static_cast<std::int64_t>(call.group_id >> (kRankBits + 2) << (kRankBits + 1)) |
         (call.point_to_point ? kMessageBit : 0) | call.group_size;
  collectives_.all_reduce(std::span(keys), comm::Reduction::kSum);

  std::map<std::int64_t, std::int64_t> present;
  for (const std::int64_t key : keys) ++present[key];
  const auto complete = [&](std::int64_t key) { return present[key] == key % kMessageBit; };
  if (std::ranges::any_of(keys, complete)) return complete(mine);
  // No group is complete. Sends and receives go first, since in a ring each rank sends before it receives.
  const auto is_message = [](std::int64_t key) { return (key & kMessageBit) != 0; };
  if (std::ranges::any_of(keys, is_message)) return is_message(mine);
  if (round.latest.need.kind == Kind::kUserCollective) return true;
  throw Error("{} while {}, so neither can go on", describe(round.earliest), describe(round.latest));
}

}  // namespace shardrun::zero
