#pragma once

#include <cstdint>
#include <limits>
#include <string_view>

#include "runtime/onnx/file/document.h"

// docs/data.md states these. The checks throw InputError, and build nothing.

namespace shardrun::onnx {

/// Protocol Buffers read no larger message.
inline constexpr std::int64_t kMaxFileBytes = std::numeric_limits<std::int32_t>::max();

/// Checks a model's size, how deeply its graphs nest, and how much they hold.
void check_encoding(std::string_view model);

/// Checks how many nodes it would have, and how deeply nested, with each function inlined where it is called.
void check_expansion(const Document& document);

}  // namespace shardrun::onnx
