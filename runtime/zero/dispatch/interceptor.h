#pragma once

namespace shardrun::zero {

/// From now on, every operator that this thread or its backward passes run pins the pages behind its
/// arguments.
void intercept_this_thread();

/// For any other thread: from now on its operators throw where a page could go while they read it, or where
/// their write would be lost.
void check_this_thread();

/// Whether this thread is one that intercept_this_thread() speaks of.
bool intercepting();

}  // namespace shardrun::zero
