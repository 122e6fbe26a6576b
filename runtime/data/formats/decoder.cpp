#include "runtime/data/formats/decoder.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

bool is_high(char byte) { return (byte & 0x80) != 0; }

/// Of the UTF-8 character at the start of `bytes`; 0 if it is ASCII or invalid.
std::size_t multibyte_length(std::string_view bytes) {
  std::size_t end = 0;
  if (!bytes.empty()) next_character(bytes, end);
  return end > 1 ? end : 0;
}

/// Where `bytes` first look like UTF-8, or their size. Windows-1252 can spell a UTF-8 character by chance, as
/// in "ß“", but hardly a common one, or two in a row.
std::size_t find_utf8(std::string_view bytes) {
  constexpr std::string_view kCommonLeads = "\xc2\xc3\xc5\xce\xd0\xe2\xe3\xef\xf0";
  for (std::size_t at = 0; at + 1 < bytes.size(); ++at) {
    // The second byte of a character is rare in Windows-1252, so this passes over nearly all of it.
    if ((bytes[at + 1] & 0xc0) != 0x80) continue;
    const std::size_t first = multibyte_length(bytes.substr(at));
    const bool common = kCommonLeads.find(bytes[at]) != std::string_view::npos;
    if (first > 0 && (common || multibyte_length(bytes.substr(at + first)) > 0)) return at;
  }
  return bytes.size();
}

/// Where `bytes` first look like another code page, or their size. No Western word has six accented letters
/// in a row, as Russian and Chinese text does. A drawn-out "äää" counts as one.
std::size_t find_other_code_page(std::string_view bytes) {
  constexpr std::size_t kRun = 6;
  const auto is_letter = [&](std::size_t at) { return static_cast<unsigned char>(bytes[at]) > 0xa0; };
  // Such a run includes one of every six bytes.
  for (std::size_t at = 0; at < bytes.size(); at += kRun) {
    if (!is_letter(at)) continue;
    while (at > 0 && is_letter(at - 1)) --at;
    for (std::size_t letters = 0; at < bytes.size() && is_letter(at); ++at) {
      if (letters == 0 || bytes[at] != bytes[at - 1]) ++letters;
      if (letters == kRun) return at;
    }
  }
  return bytes.size();
}

}  // namespace

std::string Decoder::decode(std::string& bytes, bool last, std::string& out) {
  if (!std::exchange(started_, true)) encoding_ = take_encoding(bytes);
  // The last three bytes may begin a character that the next block completes.
  const std::size_t whole = bytes.size() - (last ? 0 : std::min<std::size_t>(3, bytes.size()));
  const std::string_view block = std::string_view(bytes).substr(0, whole);
  if (!encoding_ && std::ranges::any_of(block, is_high)) {
    const bool utf8 = utf8_only_ || find_invalid_utf8(bytes) >= whole || find_utf8(bytes) < bytes.size();
    encoding_ = utf8 ? Encoding::kUtf8 : Encoding::kWindows1252;
  }

  std::size_t used = whole;
  if (!encoding_ || encoding_ == Encoding::kUtf8) {
    // UTF-8 needs only a check, which is several times faster than a conversion.
    if (encoding_) used = std::min(find_invalid_utf8(bytes), bytes.size());
    out.append(bytes, 0, used);
    if (used < whole) {
      return fmt::format(
          "byte 0x{:02X} is not UTF-8, as the rest of the text is; save the whole file as UTF-8",
          static_cast<unsigned char>(bytes[used]));
    }
  } else if (is_windows_1252()) {
    const std::size_t utf8 = find_utf8(bytes);
    used = append_as_utf8(*encoding_, block.substr(0, std::min(utf8, find_other_code_page(bytes))), out);
    if (used < whole && used == utf8) {
      return "this line is UTF-8, but an earlier one is Windows-1252; save the whole file as UTF-8";
    }
    if (used < whole) {
      return fmt::format(
          "the text at byte 0x{:02X} is neither UTF-8 nor Windows-1252; save the file as UTF-8",
          static_cast<unsigned char>(bytes[used]));
    }
  } else {
    used = append_as_utf8(*encoding_, bytes, out);
    if (used < whole) return "the UTF-16 text is damaged; save the file as UTF-8";
  }
  bytes.erase(0, used);
  return "";
}

}  // namespace shardrun::data
