#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/base/encoding.h"
#include "runtime/base/progress.h"
#include "runtime/data/formats/byte_stream.h"
#include "runtime/data/formats/records.h"

namespace shardrun::data {

/// A window that moves over a file's text, which is valid UTF-8 with no byte order mark and with "\n" for
/// every kind of line end. `file` must outlive it. Throws InputError.
class TextStream {
 public:
  struct Options {
    /// Text without a byte order mark is never taken for Windows-1252.
    bool utf8_only = false;
    /// May be empty. Hears of an encoding that was guessed.
    Notify notify;
  };

  TextStream(const std::filesystem::path& file, Options options);

  /// What has been read and not yet passed. Any read invalidates it.
  std::string_view rest() const { return std::string_view(text_).substr(passed_); }
  /// Lengthens rest() by a block, or by half if that is more. False at the end of the file.
  bool read_more();
  /// The same, for a row that starts rest() and may not end in it. Refuses a row past the limit.
  bool read_more_of_row();
  /// False if nothing is left.
  bool has_text() { return !rest().empty() || read_more(); }
  void advance(std::size_t count);

  /// Of the start of rest().
  Place place() const { return place_; }
  std::int64_t bytes_read() const { return bytes_.position(); }

 private:
  void read_block();
  /// Moves `bytes` to `text_` as UTF-8, but for a character that the next block completes. Where they are not
  /// text it stops, and returns why.
  std::string decode(std::string& bytes);
  void unify_line_ends(std::size_t from);

  Options options_;
  ByteStream bytes_;
  /// Unset while the text has been ASCII.
  std::optional<Encoding> encoding_;
  std::string undecoded_;
  bool started_ = false;
  bool ended_ = false;
  bool after_return_ = false;

  std::string text_;
  std::size_t passed_ = 0;
  Place place_;
};

}  // namespace shardrun::data
