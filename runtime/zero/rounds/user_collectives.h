#pragma once

#include <span>

namespace c10 {
struct FunctionSchema;
struct IValue;
}  // namespace c10

/// The user's own torch.distributed calls, which the interceptor sees as c10d operators. A rank that is
/// blocked in one serves no rounds, so it must not enter while another member still needs it; see Note
/// [Rounds].
namespace shardrun::zero {

class Rounds;

/// From now on, the calls of this thread and its backward passes wait in `rounds`, which must outlive them.
void route_collectives_through(Rounds& rounds);

/// This thread's calls wait there too. It is for a thread that drives an engine, which shows in its ending a
/// pass or coming to a barrier. A thread in the background must not wait, since on another rank the training
/// may be at a barrier meanwhile. It need not either, since its rank's training goes on serving rounds.
void route_this_thread();
bool collectives_are_routed();

/// The interceptor calls this before a c10d operator. It returns when the operator may safely block.
void wait_for_group(const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments);

/// Waits for the c10d::Work among the operator's results, if there is one.
void finish_collective(std::span<const c10::IValue> results);

}  // namespace shardrun::zero
