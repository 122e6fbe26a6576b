#pragma once

namespace at {
class Tensor;
}

namespace shardrun::zero {

/// Turns the interceptor on for this thread and its backward passes. It is a fallback of PyTorch's dispatcher
/// that runs before every operator. It pins parameters (see Note [Demand paging]), tracks writes to them,
/// matches mixed types, and holds back user collectives.
void intercept_this_thread();

/// Gives the tensor the interceptor's key, which its later views inherit. The first operator on any of them
/// then turns the interceptor on for whichever thread runs it; see Note [Threads].
void intercept_everywhere(const at::Tensor& tensor);
bool is_intercepted_everywhere(const at::Tensor& tensor);

/// Whether the interceptor is on for this thread.
bool intercepting();

}  // namespace shardrun::zero
