#pragma once

namespace shardrun::zero {

/// From now on, every operator that this thread or its backward passes run pins the storages behind its
/// arguments.
void intercept_this_thread();

/// For any other thread: from now on its operators throw where a parameter could be evicted while they read
/// it, or where their write would be lost.
void check_this_thread();

/// Whether this thread is one that intercept_this_thread() speaks of.
bool intercepting();

}  // namespace shardrun::zero
