#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "runtime/base/files.h"

struct z_stream_s;

namespace shardrun::data {

/// A file's bytes from start to end, unpacked if it is gzip. Throws InputError.
class ByteStream {
 public:
  explicit ByteStream(const std::filesystem::path& file);

  /// Appends `count` bytes, or fewer at the end of the file, and then returns false.
  bool read(std::size_t count, std::string& out);
  /// In the file as it is stored.
  std::int64_t position() const { return position_; }

 private:
  /// Refills `stored_` if all of it is used. False at the end of the file.
  bool fill();
  void unpack(std::size_t count, std::string& out);

  File file_;
  std::int64_t position_ = 0;
  std::string stored_;
  std::size_t used_ = 0;
  std::unique_ptr<z_stream_s, void (*)(z_stream_s*)> gzip_;
  bool inside_member_ = false;
};

}  // namespace shardrun::data
