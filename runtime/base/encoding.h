#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace shardrun {

enum class Encoding { kUtf8, kUtf16Little, kUtf16Big, kWindows1252 };

/// The encoding that the start of a file shows, if any: by a byte order mark, which is removed, or by the
/// zero bytes that ASCII characters have in UTF-16.
std::optional<Encoding> take_encoding(std::string& bytes);

/// Appends `bytes` to `out` as UTF-8, and returns how many of them it has used. It stops before a character
/// that is invalid or cut short.
std::size_t append_as_utf8(Encoding encoding, std::string_view bytes, std::string& out);

}  // namespace shardrun
