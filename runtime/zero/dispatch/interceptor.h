#pragma once

namespace shardrun::zero {

/// Turns the interceptor on for this thread and its backward passes. It is a fallback of PyTorch's dispatcher
/// that runs before every operator. It pins parameters (see Note [Demand paging]), tracks writes to them,
/// matches mixed types, and holds back user collectives.
void intercept_this_thread();

/// For a thread other than the engine's. From now on its operators throw if they read a parameter that could
/// be evicted meanwhile, or write to one so that the write would be lost.
void check_this_thread();

/// Whether the interceptor is on for this thread, and does more than check.
bool intercepting();

}  // namespace shardrun::zero
