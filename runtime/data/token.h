#pragma once

#include <cstdint>

namespace shardrun::data {

inline constexpr std::int32_t kNoLabel = -100;

struct Token {
  static constexpr std::int64_t kIdLimit = 1 << 24;
  static constexpr std::int64_t kTypeLimit = 1 << 7;

  std::uint32_t id : 24 = 0;
  std::uint32_t type : 7 = 0;
  /// Its attention_mask is 0.
  std::uint32_t padding : 1 = 0;
};

}  // namespace shardrun::data
