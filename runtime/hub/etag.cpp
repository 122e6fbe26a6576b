#include "runtime/hub/etag.h"

#include <array>
#include <memory>
#include <string>

#include <fmt/ranges.h>
#include <openssl/evp.h>

#include "runtime/base/error.h"

namespace shardrun::hub {
namespace {

constexpr std::size_t kSha1Digits = 40;
constexpr std::size_t kSha256Digits = 64;

std::string digest(const EVP_MD* kind, std::string_view prefix, const File& file,
                   const std::function<void(std::int64_t)>& reading) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  if (!context || EVP_DigestInit(context.get(), kind) != 1) throw Error("OpenSSL cannot compute a hash");
  EVP_DigestUpdate(context.get(), prefix.data(), prefix.size());
  std::int64_t done = 0;
  file.read_blocks([&](std::span<const std::byte> block) {
    EVP_DigestUpdate(context.get(), block.data(), block.size());
    reading(done += std::ssize(block));
  });
  std::array<unsigned char, EVP_MAX_MD_SIZE> bytes{};
  unsigned count = 0;
  EVP_DigestFinal(context.get(), bytes.data(), &count);
  return fmt::format("{:02x}", fmt::join(std::span(bytes).first(count), ""));
}

}  // namespace

bool is_hash(std::string_view etag) {
  return (etag.size() == kSha1Digits || etag.size() == kSha256Digits) &&
         etag.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool has_hash(const File& file, std::string_view etag, const std::function<void(std::int64_t)>& reading) {
  if (etag.size() == kSha256Digits) return digest(EVP_sha256(), "", file, reading) == etag;
  // A mirror's ETag of this length may be the SHA-1 of the content alone.
  return digest(EVP_sha1(), fmt::format("blob {}", file.size()) + '\0', file, reading) == etag ||
         digest(EVP_sha1(), "", file, reading) == etag;
}

}  // namespace shardrun::hub
