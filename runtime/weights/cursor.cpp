#include "runtime/weights/cursor.h"

#include <algorithm>
#include <span>
#include <utility>

namespace shardrun::weights {

void fail_damaged(const File& file, std::string_view reason) {
  throw InputError("{} is damaged: {}; download or copy it again", file.path().string(), reason);
}

Cursor::Cursor(const File& file, std::int64_t begin, std::int64_t end)
    : file_(file), position_(begin), end_(std::min(end, file.size())) {
  if (begin < 0 || begin > end_) fail_damaged(file, "it is cut short, or points past its own end");
}

void Cursor::skip(std::uint64_t bytes) {
  if (std::cmp_greater(bytes, end_ - position_)) {
    fail_damaged(file_, fmt::format("what starts at byte {} is cut short", position_));
  }
  position_ += static_cast<std::int64_t>(bytes);
}

char Cursor::next() {
  constexpr std::int64_t kBufferBytes = 4096;
  const std::int64_t place = position_;
  skip(1);
  if (place >= buffered_ + std::ssize(buffer_)) {
    buffered_ = place;
    buffer_.resize(std::min(kBufferBytes, end_ - place));
    file_.read_at(place, std::as_writable_bytes(std::span(buffer_)));
  }
  return buffer_[place - buffered_];
}

std::uint64_t Cursor::number(int bytes) {
  std::uint64_t value = 0;
  for (int i = 0; i < bytes; ++i) value |= std::uint64_t{static_cast<unsigned char>(next())} << (8 * i);
  return value;
}

std::string Cursor::text(std::uint64_t bytes) {
  std::string result;
  while (result.size() < bytes) result.push_back(next());
  return result;
}

}  // namespace shardrun::weights
