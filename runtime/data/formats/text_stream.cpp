#include "runtime/data/formats/text_stream.h"

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/data/limits.h"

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

}  // namespace

TextStream::TextStream(const std::filesystem::path& file, Options options)
    : options_(std::move(options)), bytes_(file), decoder_(options_.utf8_only), place_{&file, 1} {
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
  if (!std::exchange(started_, true)) refuse_binary_formats(*place_.file, undecoded_);
  const std::size_t before = text_.size();
  const bool guessed = decoder_.is_windows_1252();
  std::string fault = decoder_.decode(undecoded_, ended_, text_);
  unify_line_ends(before);
  if (const std::size_t zero = text_.find('\0', before); zero != std::string::npos) {
    text_.resize(zero);
    fault = "byte 0x00 is not text; save the file as UTF-8";
  }
  if (!fault.empty()) {
    advance(text_.size());
    place_.fail("{}", fault);
  }
  if (!guessed && decoder_.is_windows_1252() && options_.notify) {
    options_.notify(fmt::format("{} is not UTF-8; reading it as Windows-1252", place_.file->string()));
  }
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
