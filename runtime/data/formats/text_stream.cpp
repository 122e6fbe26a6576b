#include "runtime/data/formats/text_stream.h"

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/data/limits.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t kTextBlockBytes = 1 << 18;

void refuse_binary_formats(const std::filesystem::path& file, std::string_view bytes) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 10> kSignatures{{
      {"\x1f\x8b", "compressed with gzip twice"},
      {"\x28\xb5\x2f\xfd", "compressed with zstd"},
      {"\xfd\x37zXZ", "compressed with xz"},
      {"BZh91AY&SY", "compressed with bzip2"},
      {"PK\x03\x04", "a zip archive or a spreadsheet"},
      {"\xd0\xcf\x11\xe0", "a spreadsheet or another Office file"},
      {"PAR1\x15", "a Parquet file inside gzip"},
      {"ARROW1\0"sv, "an Arrow file"},
      {"\xff\xff\xff\xff", "an Arrow stream"},
      {"version https://git-lfs", "a Git LFS pointer, not the file that it stands for"},
  }};
  for (const auto& [signature, what] : kSignatures) {
    if (!bytes.starts_with(signature)) continue;
    throw InputError("{} is {}; give the content as CSV, TSV, JSON, Parquet or plain text", file.string(),
                     what);
  }
}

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

TextStream::TextStream(const std::filesystem::path& file, Options options)
    : options_(std::move(options)), bytes_(file), place_{&file, 1} {
  read_more();
}

bool TextStream::read_more() {
  text_.erase(0, std::exchange(passed_, 0));
  const std::size_t before = text_.size();
  const std::size_t goal = std::max(before + 1, std::min(before + before / 2, kMaxRowBytes + 1));
  while (text_.size() < goal && !ended_) read_block();
  return text_.size() > before;
}

bool TextStream::read_more_of_row() {
  if (rest().size() > kMaxRowBytes) {
    place_.fail("the row is longer than {} MiB, the limit; is a closing quote or a line end missing?",
                kMaxRowBytes >> 20);
  }
  return read_more();
}

void TextStream::advance(std::size_t count) {
  const std::string_view passed = rest().substr(0, count);
  place_.line += std::ranges::count(passed, '\n');
  passed_ += passed.size();
}

void TextStream::read_block() {
  ended_ = !bytes_.read(kTextBlockBytes, undecoded_);
  if (!std::exchange(started_, true)) {
    refuse_binary_formats(*place_.file, undecoded_);
    encoding_ = take_encoding(undecoded_);
  }
  const std::size_t before = text_.size();
  const bool guessed = encoding_ == Encoding::kWindows1252;
  std::string fault = decode(undecoded_);
  unify_line_ends(before);
  if (const std::size_t zero = text_.find('\0', before); zero != std::string::npos) {
    text_.resize(zero);
    fault = "byte 0x00 is not text; save the file as UTF-8";
  }
  if (!fault.empty()) {
    advance(text_.size());
    place_.fail("{}", fault);
  }
  if (!guessed && encoding_ == Encoding::kWindows1252 && options_.notify) {
    options_.notify(fmt::format("{} is not UTF-8; reading it as Windows-1252", place_.file->string()));
  }
}

std::string TextStream::decode(std::string& bytes) {
  // The last three bytes may begin a character that the next block completes.
  const std::size_t whole = bytes.size() - (ended_ ? 0 : std::min<std::size_t>(3, bytes.size()));
  const std::string_view block = std::string_view(bytes).substr(0, whole);
  if (!encoding_ && std::ranges::any_of(block, is_high)) {
    const bool utf8 =
        options_.utf8_only || find_invalid_utf8(bytes) >= whole || find_utf8(bytes) < bytes.size();
    encoding_ = utf8 ? Encoding::kUtf8 : Encoding::kWindows1252;
  }

  std::size_t used = whole;
  if (!encoding_ || encoding_ == Encoding::kUtf8) {
    // UTF-8 needs only a check, which is several times faster than a conversion.
    if (encoding_) used = std::min(find_invalid_utf8(bytes), bytes.size());
    text_.append(bytes, 0, used);
    if (used < whole) {
      return fmt::format(
          "byte 0x{:02X} is not UTF-8, as the rest of the text is; save the whole file as UTF-8",
          static_cast<unsigned char>(bytes[used]));
    }
  } else if (encoding_ == Encoding::kWindows1252) {
    const std::size_t utf8 = find_utf8(bytes);
    used = append_as_utf8(*encoding_, block.substr(0, std::min(utf8, find_other_code_page(bytes))), text_);
    if (used < whole && used == utf8) {
      return "this line is UTF-8, but an earlier one is Windows-1252; save the whole file as UTF-8";
    }
    if (used < whole) {
      return fmt::format(
          "the text at byte 0x{:02X} is neither UTF-8 nor Windows-1252; save the file as UTF-8",
          static_cast<unsigned char>(bytes[used]));
    }
  } else {
    used = append_as_utf8(*encoding_, bytes, text_);
    if (used < whole) return "the UTF-16 text is damaged; save the file as UTF-8";
  }
  bytes.erase(0, used);
  return "";
}

void TextStream::unify_line_ends(std::size_t from) {
  std::size_t kept = after_return_ ? from : std::min(text_.find('\r', from), text_.size());
  for (std::size_t at = kept; at < text_.size(); ++at) {
    const char c = text_[at];
    if (std::exchange(after_return_, c == '\r') && c == '\n') continue;
    text_[kept++] = c == '\r' ? '\n' : c;
  }
  text_.resize(kept);
}

}  // namespace shardrun::data
