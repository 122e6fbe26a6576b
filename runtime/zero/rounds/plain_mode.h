#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace shardrun::zero {

/// The interceptor's dispatch key. It comes before autograd's, and PyTorch itself does not use it.
inline constexpr c10::DispatchKey kInterceptorKey = c10::DispatchKey::DeferredInit;

/// The engine works in the middle of the user's operators. While this lives, its own are free of the
/// user's inference mode, autocast and dispatch modes, of autograd, and of the interceptor.
class PlainMode {
  c10::InferenceMode inference_{false};
  c10::AutoGradMode gradients_{false};
  c10::impl::ForceDispatchKeyGuard keys_{c10::default_included_set,
                                         c10::default_excluded_set.add(kInterceptorKey)};
};

}  // namespace shardrun::zero
