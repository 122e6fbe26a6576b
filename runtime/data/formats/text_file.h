#pragma once

#include <algorithm>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include "runtime/data/formats/records.h"

namespace shardrun::data {

/// A file's text as valid UTF-8, with no byte order mark and with "\n" for every kind of line end.
/// Encodings are dealt with here and nowhere else. Throws InputError.
std::string read_text(const std::filesystem::path& file);

/// The base of the readers of text formats: a position that knows its line.
class TextReader : public RecordReader {
 public:
  TextReader(const std::filesystem::path& file, std::string text)
      : text_(std::move(text)), place_{&file, 1} {}

  std::int64_t bytes_read() const final { return static_cast<std::int64_t>(position_); }
  std::int64_t bytes() const final { return std::ssize(text_); }

 protected:
  std::string_view rest() const { return std::string_view(text_).substr(position_); }
  Place place() const { return place_; }

  void advance(std::size_t count) {
    const std::string_view passed = rest().substr(0, count);
    place_.line += std::ranges::count(passed, '\n');
    position_ += passed.size();
  }

 private:
  std::string text_;
  std::size_t position_ = 0;
  Place place_;
};

}  // namespace shardrun::data
