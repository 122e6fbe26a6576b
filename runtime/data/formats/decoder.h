#pragma once

#include <optional>
#include <string>

#include "runtime/base/encoding.h"

namespace shardrun::data {

/// Chooses a data file's encoding, and turns its bytes into UTF-8 block by block.
class Decoder {
 public:
  /// With `utf8_only`, text without a byte order mark is never taken for Windows-1252.
  explicit Decoder(bool utf8_only) : utf8_only_(utf8_only) {}

  /// Moves text from `bytes` to `out`, but for a character that the next block completes. Where the bytes are
  /// not text it stops, and returns why.
  std::string decode(std::string& bytes, bool last, std::string& out);

  bool is_windows_1252() const { return encoding_ == Encoding::kWindows1252; }

 private:
  bool utf8_only_;
  bool started_ = false;
  /// Unset while the text has been ASCII.
  std::optional<Encoding> encoding_;
};

}  // namespace shardrun::data
