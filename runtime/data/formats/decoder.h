#pragma once

#include <string>
#include <string_view>

namespace shardrun::data {

/// Turns a file's bytes into UTF-8, block by block. Encodings are dealt with here and nowhere else.
class Decoder {
 public:
  /// With `utf8_only`, text without a byte order mark is never taken for Windows-1252.
  explicit Decoder(bool utf8_only) : utf8_only_(utf8_only) {}

  /// Moves text from `bytes` to `out`, but for a character that the next block completes. Where the bytes are
  /// not text it stops, and returns why.
  std::string decode(std::string& bytes, bool last, std::string& out);

  bool is_windows_1252() const { return encoding_ == Encoding::kWindows1252; }

 private:
  enum class Encoding { kUnseen, kAscii, kUtf8, kUtf16Little, kUtf16Big, kWindows1252 };

  void read_mark(std::string& bytes);

  bool utf8_only_;
  Encoding encoding_ = Encoding::kUnseen;
};

}  // namespace shardrun::data
