#pragma once

#include <span>

namespace c10 {
struct FunctionSchema;
struct IValue;
}  // namespace c10

/// The user's own collectives, which are the operators of c10d. A rank blocked in one serves no rounds, so
/// it must not enter one while another member still needs it; see Note [Rounds].
namespace shardrun::zero {

class Rounds;

/// From now on this thread's collectives, and its backward passes', wait in `rounds`, which must last.
void route_collectives_through(Rounds& rounds);

void wait_for_group(const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments);

/// Waits for the work among an operator's results.
void finish_collective(std::span<const c10::IValue> results);

}  // namespace shardrun::zero
