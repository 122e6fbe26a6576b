#include "runtime/data/formats/byte_stream.h"

#include <algorithm>
#include <cerrno>
#include <system_error>

#include <unistd.h>
#include <zlib.h>

#include "runtime/base/error.h"

namespace shardrun::data {
namespace {

constexpr std::size_t kBlockBytes = 1 << 16;
/// The largest window, with a gzip header.
constexpr int kGzipWindowBits = MAX_WBITS + 16;

void end_gzip(z_stream* stream) {
  inflateEnd(stream);
  delete stream;
}

}  // namespace

ByteStream::ByteStream(const std::filesystem::path& file)
    : file_(open_input(file)), gzip_(nullptr, end_gzip) {
  if (!fill() || !stored_.starts_with("\x1f\x8b")) return;
  gzip_.reset(new z_stream{});
  if (inflateInit2(gzip_.get(), kGzipWindowBits) != Z_OK) throw std::bad_alloc();
}

bool ByteStream::fill() {
  if (used_ < stored_.size()) return true;
  stored_.resize(kBlockBytes);
  ssize_t count = 0;
  while ((count = ::read(file_.descriptor(), stored_.data(), stored_.size())) < 0) {
    if (errno == EINTR) continue;
    throw InputError("cannot read {}: {}", file_.path().string(), std::generic_category().message(errno));
  }
  stored_.resize(count);
  used_ = 0;
  position_ += count;
  return count > 0;
}

void ByteStream::unpack(std::size_t count, std::string& out) {
  if (!inside_member_) {
    // Files may be joined end to end, and tapes pad them with zeros.
    used_ = std::min(stored_.find_first_not_of('\0', used_), stored_.size());
    if (used_ == stored_.size()) return;
    inflateReset(gzip_.get());
  }
  const std::size_t before = out.size();
  out.resize(before + count);
  gzip_->next_in = reinterpret_cast<Bytef*>(stored_.data() + used_);
  gzip_->avail_in = stored_.size() - used_;
  gzip_->next_out = reinterpret_cast<Bytef*>(out.data() + before);
  gzip_->avail_out = count;
  const int result = inflate(gzip_.get(), Z_NO_FLUSH);
  if (result != Z_OK && result != Z_STREAM_END) {
    throw InputError("{} is a damaged gzip file ({}); get it again", file_.path().string(),
                     gzip_->msg != nullptr ? gzip_->msg : zError(result));
  }
  inside_member_ = result == Z_OK;
  used_ = stored_.size() - gzip_->avail_in;
  out.resize(out.size() - gzip_->avail_out);
}

bool ByteStream::read(std::size_t count, std::string& out) {
  const std::size_t goal = out.size() + count;
  while (out.size() < goal && fill()) {
    if (gzip_) {
      unpack(goal - out.size(), out);
    } else {
      const std::size_t taken = std::min(goal - out.size(), stored_.size() - used_);
      out.append(stored_, used_, taken);
      used_ += taken;
    }
  }
  if (out.size() < goal && inside_member_) {
    throw InputError("{} is a gzip file that is cut short; get it again", file_.path().string());
  }
  return out.size() == goal;
}

}  // namespace shardrun::data
