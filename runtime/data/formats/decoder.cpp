#include "runtime/data/formats/decoder.h"

#include <algorithm>

#include <fmt/format.h>

#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

constexpr std::size_t kNone = std::string_view::npos;
/// What Windows-1252 has at 0x80 to 0x9F, with "?" for its five gaps. The rest is as in Unicode.
constexpr std::u32string_view kWindowsCharacters = U"€?‚ƒ„…†‡ˆ‰Š‹Œ?Ž??‘’“”•–—˜™š›œ?žŸ";
/// No Western word has so many accented letters in a row, but every Russian or Chinese one does.
constexpr std::size_t kForeignRun = 6;

bool is_high(char byte) { return (byte & 0x80) != 0; }

/// Of the UTF-8 character at the start of `bytes`; 0 if it is ASCII or invalid.
std::size_t multibyte_length(std::string_view bytes) {
  std::size_t end = 0;
  if (!bytes.empty()) next_character(bytes, end);
  return end > 1 ? end : 0;
}

/// Windows-1252 can spell a UTF-8 character by chance, as in "ß“", but hardly one of these.
bool starts_as_utf8(std::string_view bytes) {
  const std::size_t length = multibyte_length(bytes);
  if (length == 0) return false;
  constexpr std::string_view kCommonLeads = "\xc2\xc3\xc5\xce\xd0\xe2\xe3\xef\xf0";
  return kCommonLeads.find(bytes[0]) != kNone || multibyte_length(bytes.substr(length)) > 0;
}

bool has_utf8(std::string_view bytes) {
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    if (is_high(bytes[at]) && starts_as_utf8(bytes.substr(at))) return true;
  }
  return false;
}

/// Without a UTF-8 character that may go on in the next block.
std::size_t whole_characters(std::string_view bytes) {
  for (std::size_t back = 1; back <= std::min<std::size_t>(3, bytes.size()); ++back) {
    if ((bytes[bytes.size() - back] & 0xc0) == 0xc0) return bytes.size() - back;
  }
  return bytes.size();
}

std::string from_utf8(std::string_view bytes, std::string& out) {
  const std::size_t bad = find_invalid_utf8(bytes);
  out += bytes.substr(0, bad);
  if (bad == kNone) return "";
  return fmt::format("byte 0x{:02X} is not UTF-8, as the rest of the text is; save the whole file as UTF-8",
                     static_cast<unsigned char>(bytes[bad]));
}

std::string from_windows_1252(std::string_view bytes, std::string& out) {
  std::size_t letters = 0;
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    const auto byte = static_cast<unsigned char>(bytes[at]);
    const char32_t c = byte >= 0x80 && byte < 0xa0 ? kWindowsCharacters[byte - 0x80] : byte;
    if (byte >= 0x80 && starts_as_utf8(bytes.substr(at))) {
      return "this line is UTF-8, but an earlier one is Windows-1252; save the whole file as UTF-8";
    }
    // A drawn-out "äää" counts as one letter.
    letters = byte <= 0xa0 ? 0 : letters + (at == 0 || bytes[at] != bytes[at - 1] ? 1 : 0);
    if ((c == '?' && byte != '?') || letters >= kForeignRun) {
      return fmt::format(
          "the text at byte 0x{:02X} is neither UTF-8 nor Windows-1252; save the file as UTF-8", byte);
    }
    append(out, c);
  }
  return "";
}

/// `high` is 0 if the high byte comes first, and otherwise 1.
std::string from_utf16(std::string& bytes, std::size_t high, bool last, std::string& out) {
  constexpr const char* kDamaged = "the UTF-16 text is damaged; save the file as UTF-8";
  const auto unit = [&](std::size_t at) -> char32_t {
    return static_cast<unsigned char>(bytes[at + high]) << 8 |
           static_cast<unsigned char>(bytes[at + 1 - high]);
  };
  std::size_t at = 0;
  for (; at + (last ? 2 : 4) <= bytes.size(); at += 2) {
    char32_t c = unit(at);
    if (c >> 10 == 0x36 && at + 4 <= bytes.size() && unit(at + 2) >> 10 == 0x37) {
      at += 2;
      c = 0x10000 + ((c & 0x3ff) << 10 | (unit(at) & 0x3ff));
    }
    if (c >> 11 == 0x1b) return kDamaged;
    append(out, c);
  }
  bytes.erase(0, at);
  return last && !bytes.empty() ? kDamaged : "";
}

}  // namespace

void Decoder::read_mark(std::string& bytes) {
  // Without a mark, UTF-16 shows by the zero halves of its first two characters.
  const auto zeros_at = [&](std::size_t at) {
    return bytes.size() >= 4 && bytes[at] == 0 && bytes[at + 2] == 0 && bytes[1 - at] != 0 &&
           bytes[3 - at] != 0;
  };
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) {
    encoding_ = bytes[0] == '\xff' ? Encoding::kUtf16Little : Encoding::kUtf16Big;
    bytes.erase(0, 2);
  } else if (zeros_at(0) || zeros_at(1)) {
    encoding_ = zeros_at(1) ? Encoding::kUtf16Little : Encoding::kUtf16Big;
  } else if (bytes.starts_with("\xef\xbb\xbf")) {
    encoding_ = Encoding::kUtf8;
    bytes.erase(0, 3);
  } else {
    encoding_ = utf8_only_ ? Encoding::kUtf8 : Encoding::kAscii;
  }
}

std::string Decoder::decode(std::string& bytes, bool last, std::string& out) {
  if (encoding_ == Encoding::kUnseen) read_mark(bytes);
  if (encoding_ == Encoding::kUtf16Little || encoding_ == Encoding::kUtf16Big) {
    return from_utf16(bytes, encoding_ == Encoding::kUtf16Big ? 0 : 1, last, out);
  }
  const std::string_view block = std::string_view(bytes).substr(0, last ? kNone : whole_characters(bytes));
  if (encoding_ == Encoding::kAscii && std::ranges::any_of(block, is_high)) {
    const bool utf8 = find_invalid_utf8(block) == kNone || has_utf8(block);
    encoding_ = utf8 ? Encoding::kUtf8 : Encoding::kWindows1252;
  }
  std::string fault = is_windows_1252() ? from_windows_1252(block, out) : from_utf8(block, out);
  bytes.erase(0, block.size());
  return fault;
}

}  // namespace shardrun::data
