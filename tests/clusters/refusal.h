#pragma once

#include <string>

#include <gmock/gmock.h>

#include "runtime/base/error.h"

namespace shardrun::test {

/// Matches a function that throws InputError with these words.
inline auto is_refused(const std::string& words) {
  return testing::ThrowsMessage<InputError>(testing::HasSubstr(words));
}

}  // namespace shardrun::test
