#pragma once

#include <cstdint>
#include <limits>
#include <string_view>

#include "runtime/onnx/file/document.h"

// docs/data.md states these. The checks throw InputError, and build nothing.

namespace shardrun::onnx {

/// Protocol Buffers read no larger message.
inline constexpr std::int64_t kMaxFileBytes = std::numeric_limits<std::int32_t>::max();

/// A model's bytes, the nesting of its graphs, and how much they hold.
void check_encoding(std::string_view model);

/// The nodes and the nesting that it would have with each function written out where it is called.
void check_expansion(const Document& document);

}  // namespace shardrun::onnx
