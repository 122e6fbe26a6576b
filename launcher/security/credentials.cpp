#include "launcher/security/credentials.h"

#include <sstream>
#include <utility>

#include <fmt/ranges.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <sys/stat.h>
#include <unistd.h>

#include "launcher/security/certificate.h"
#include "runtime/base/error.h"
#include "runtime/base/files.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;

/// Anyone who can connect sees the public key, and can test guesses of the secret against it.
constexpr std::size_t kLeastSecretBytes = 16;
constexpr std::int64_t kMaxSecretFileBytes = 4096;

std::string hexadecimal(const KeySeed& bytes) { return fmt::format("{:02x}", fmt::join(bytes, "")); }

KeySeed derive(std::string_view secret, std::string_view purpose, std::string_view part) {
  const std::string label = fmt::format("shardrun.v1 {} for {}", part, purpose);
  KeySeed bytes{};
  if (HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
           reinterpret_cast<const unsigned char*>(label.data()), label.size(), bytes.data(),
           nullptr) == nullptr)
    throw Error("OpenSSL cannot compute HMAC-SHA-256");
  return bytes;
}

bool are_given(const TlsFiles& files) { return !files.certificate.empty() || !files.key.empty(); }

Credentials with_tls(std::string_view secret, std::string_view purpose, const TlsFiles& files,
                     const std::string& host) {
  const Identity identity = are_given(files) ? read_identity(files.certificate, files.key)
                                             : make_identity(derive(secret, purpose, "key"), host);
  const std::string pin = protocol::kPinSeparator + protocol::pin_of(identity.certificate).value();
  return {.token = hexadecimal(derive(secret, purpose, "token")) + pin,
          .read_token = hexadecimal(derive(secret, purpose, "read token")) + pin,
          .certificate = identity.certificate,
          .private_key = identity.private_key};
}

}  // namespace

Credentials make_credentials(const protocol::Address& address, const TlsFiles& files) {
  if (address.is_loopback() && !are_given(files))
    return {.token = make_secret(), .read_token = make_secret()};
  return with_tls(make_secret(), "one job", files, address.is_wildcard() ? "" : address.host);
}

Credentials derive_credentials(std::string_view secret, std::string_view purpose, const TlsFiles& files) {
  if (secret.size() < kLeastSecretBytes) {
    throw InputError("the secret has {} characters, and needs at least {}; `openssl rand -hex 32` makes one",
                     secret.size(), kLeastSecretBytes);
  }
  return with_tls(secret, purpose, files, "");
}

Credentials make_joinable_credentials(std::string_view secret, std::string_view purpose,
                                      const TlsFiles& files) {
  Credentials credentials = derive_credentials(secret, purpose, files);
  const std::string pin = credentials.token.substr(credentials.token.find(protocol::kPinSeparator));
  credentials.join_token = std::exchange(credentials.token, make_secret() + pin);
  credentials.read_token = make_secret() + pin;
  return credentials;
}

std::string make_secret() {
  KeySeed bytes{};
  if (::getentropy(bytes.data(), bytes.size()) != 0)
    throw Error("the kernel gave no random bytes for a secret");
  return hexadecimal(bytes);
}

std::string read_secret(const fs::path& file) {
  struct stat status{};
  if (::stat(file.c_str(), &status) == 0) {
    if (S_ISREG(status.st_mode) && (status.st_mode & 077) != 0)
      throw InputError("{0} holds a secret, but is open to other users; run `chmod 600 {0}`", file.string());
    if (status.st_size > kMaxSecretFileBytes || S_ISCHR(status.st_mode))
      throw InputError("{} is not a file with a secret, which is one word", file.string());
  }
  std::istringstream words(read_file(file));
  std::string secret;
  if (std::string more; !(words >> secret) || words >> more)
    throw InputError("{} must hold one word, the secret", file.string());
  return secret;
}

std::string read_or_make_secret(const fs::path& file) {
  std::error_code ignored;
  if (!fs::exists(file, ignored)) {
    fs::create_directories(file.parent_path(), ignored);
    // Of several links to one name the first wins, also over NFS, and its content is already whole.
    const fs::path draft = fmt::format("{}.{:.16}", file.string(), make_secret());
    write_file_atomically(draft, make_secret() + '\n', 0600);
    fs::create_hard_link(draft, file, ignored);
    if (!fs::exists(file, ignored)) fs::rename(draft, file, ignored);
    fs::remove(draft, ignored);
  }
  return read_secret(file);
}

bool is_same_secret(std::string_view given, std::string_view secret) {
  return !secret.empty() && given.size() == secret.size() &&
         CRYPTO_memcmp(given.data(), secret.data(), secret.size()) == 0;
}

}  // namespace shardrun::launcher
