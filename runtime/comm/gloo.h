#pragma once

#include <memory>
#include <string>

#include <c10/util/intrusive_ptr.h>

#include "runtime/base/key_value_store.h"
#include "runtime/comm/group_options.h"
#include "runtime/comm/link.h"

namespace c10d {
class Backend;
}

namespace shardrun::comm {

/// A ProcessGroupGloo that listens on `options.address` only. Every rank calls it.
c10::intrusive_ptr<c10d::Backend> connect_gloo_backend(KeyValueStore& store, const std::string& prefix,
                                                       const GroupOptions& options);

/// A link over connections of its own, for messages of up to `capacity` bytes. Every rank calls it.
std::unique_ptr<Link> connect_gloo(KeyValueStore& store, const std::string& prefix,
                                   const GroupOptions& options, std::int64_t capacity);

}  // namespace shardrun::comm
