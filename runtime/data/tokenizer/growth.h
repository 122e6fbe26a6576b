#pragma once

#include <string_view>

#include "runtime/base/error.h"
#include "runtime/data/limits.h"

namespace shardrun::data {

/// Refuses a text that has grown too long, since stages that each double it would soon fill any memory.
inline void check_growth(std::string_view text) {
  constexpr std::size_t kLimit = 4 * kMaxRowBytes;
  if (text.size() > kLimit)
    throw InputError("the tokenizer's stages make a text longer than {} MiB, the limit", kLimit >> 20);
}

}  // namespace shardrun::data
