#include "runtime/data/formats/text_file.h"

#include <array>

#include "runtime/base/files.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using namespace std::string_view_literals;

Place place_after(const std::filesystem::path& file, std::string_view text) {
  return {&file, 1 + std::ranges::count(text, '\n')};
}

void refuse_binary_formats(const std::filesystem::path& file, std::string_view bytes) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 6> kSignatures{{
      {"\x1f\x8b", "compressed with gzip"},
      {"\x28\xb5\x2f\xfd", "compressed with zstd"},
      {"PK\x03\x04", "a zip archive or a spreadsheet"},
      {"PAR1\x15", "a Parquet file"},
      {"ARROW1\0"sv, "an Arrow file"},
      {"version https://git-lfs", "a Git LFS pointer, not the file that it stands for"},
  }};
  for (const auto& [signature, what] : kSignatures) {
    if (bytes.starts_with(signature)) {
      throw InputError("{} is {}; give the content as CSV, TSV, JSON or plain text", file.string(), what);
    }
  }
}

std::string from_utf16(const std::filesystem::path& file, std::string_view bytes) {
  const std::size_t high = bytes[0] == '\xfe' ? 0 : 1;
  const auto unit = [&](std::size_t at) -> char32_t {
    if (at + 2 > bytes.size()) return 0xdc00;
    return static_cast<unsigned char>(bytes[at + high]) << 8 |
           static_cast<unsigned char>(bytes[at + 1 - high]);
  };
  std::string text;
  for (std::size_t at = 2; at < bytes.size(); at += 2) {
    char32_t c = unit(at);
    if (c >> 10 == 0x36 && at + 4 <= bytes.size() && unit(at + 2) >> 10 == 0x37) {
      at += 2;
      c = 0x10000 + ((c & 0x3ff) << 10 | (unit(at) & 0x3ff));
    }
    if (c >> 11 == 0x1b) place_after(file, text).fail("the UTF-16 text is damaged; save the file as UTF-8");
    append(text, c);
  }
  return text;
}

void unify_line_ends(std::string& text) {
  std::size_t kept = text.find('\r');
  if (kept == std::string::npos) return;
  for (std::size_t at = kept; at < text.size(); ++at) {
    if (text[at] == '\r' && text[at + 1] == '\n') continue;
    text[kept++] = text[at] == '\r' ? '\n' : text[at];
  }
  text.resize(kept);
}

}  // namespace

std::string read_text(const std::filesystem::path& file) {
  std::string text = read_file(file);
  refuse_binary_formats(file, text);
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) text = from_utf16(file, text);
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  unify_line_ends(text);
  // A zero byte is valid UTF-8, but it is the sign of UTF-16 without a mark, or of no text at all.
  const std::size_t bad = std::min(find_invalid_utf8(text), text.find('\0'));
  if (bad != std::string::npos) {
    place_after(file, std::string_view(text).substr(0, bad))
        .fail("byte 0x{:02X} is not UTF-8 text; save the file as UTF-8",
              static_cast<unsigned char>(text[bad]));
  }
  return text;
}

}  // namespace shardrun::data
