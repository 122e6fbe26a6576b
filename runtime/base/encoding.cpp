#include "runtime/base/encoding.h"

#include <array>
#include <cerrno>
#include <cstdint>
#include <system_error>

#include <iconv.h>

#include "runtime/base/error.h"

namespace shardrun {

std::optional<Encoding> take_encoding(std::string& bytes) {
  const auto take = [&](std::string_view mark) {
    const bool marked = bytes.starts_with(mark);
    if (marked) bytes.erase(0, mark.size());
    return marked;
  };
  if (take("\xef\xbb\xbf")) return Encoding::kUtf8;
  if (take("\xff\xfe")) return Encoding::kUtf16Little;
  if (take("\xfe\xff")) return Encoding::kUtf16Big;
  const std::size_t zero = bytes.find('\0');
  if (zero > 1 || bytes.find('\0', 2) == std::string::npos) return std::nullopt;
  return zero == 0 ? Encoding::kUtf16Big : Encoding::kUtf16Little;
}

std::size_t append_as_utf8(Encoding encoding, std::string_view bytes, std::string& out) {
  const char* name = std::array{"UTF-8", "UTF-16LE", "UTF-16BE", "CP1252"}[static_cast<int>(encoding)];
  const std::size_t before = out.size();
  // One byte of Windows-1252 can become three.
  std::size_t room = 3 * bytes.size();
  out.resize(before + room);
  char* from = const_cast<char*>(bytes.data());
  char* to = out.data() + before;
  std::size_t left = bytes.size();

  iconv_t converter = iconv_open("UTF-8", name);
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    throw Error("iconv cannot read {} on this host: {}", name, std::generic_category().message(errno));
  }
  iconv(converter, &from, &left, &to, &room);
  iconv_close(converter);
  out.resize(out.size() - room);
  return bytes.size() - left;
}

}  // namespace shardrun
