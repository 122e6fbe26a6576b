#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/base/descriptor.h"
#include "runtime/base/key_value_store.h"
#include "runtime/comm/group_options.h"

namespace shardrun::comm {

/// Ranks whose identities are equal can share a segment.
std::string host_identity();

/// Zeroed memory that the ranks of one host all map. It has no name, so it ends with its last user.
/// Rank 0 hands it over an abstract Unix socket to whoever shows a secret from the store; that needs
/// neither a shared file system nor the right to trace another process.
class SharedSegment {
 public:
  /// Every rank calls it. Rank 0's `bytes` decides the size.
  SharedSegment(KeyValueStore& store, const std::string& key, const GroupOptions& options,
                std::int64_t bytes);
  SharedSegment(const SharedSegment&) = delete;
  SharedSegment& operator=(const SharedSegment&) = delete;
  ~SharedSegment();

  std::byte* data() const { return data_; }
  std::int64_t bytes() const { return bytes_; }

  /// A rank whose socket has closed, as it does when a process dies. Rank 0 sees all the others, and
  /// they see rank 0. Does not block.
  std::optional<int> departed_rank() const;

 private:
  Descriptor serve(KeyValueStore& store, const std::string& key, const GroupOptions& options,
                   std::int64_t bytes);
  Descriptor fetch(KeyValueStore& store, const std::string& key, const GroupOptions& options);

  /// By rank.
  std::vector<Descriptor> sockets_;
  std::byte* data_ = nullptr;
  std::int64_t bytes_ = 0;
};

}  // namespace shardrun::comm
