#include "proto/channel.h"

#include <algorithm>
#include <array>
#include <utility>

#include <arpa/inet.h>
#include <fmt/ranges.h>
#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <openssl/crypto.h>
#include <openssl/pem.h>

#include "runtime/base/error.h"
#include "runtime/base/numbers.h"

namespace shardrun::protocol {
namespace {

namespace tls = grpc::experimental;

constexpr std::size_t kMaxTokenBytes = 512;

/// gRPC's threads outlive main, so OpenSSL must not free its state at exit. It heeds this only before its
/// first use.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): a C function
[[maybe_unused]] const int kOpenSslStays = OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);

bool is_literal(int family, const std::string& host) {
  in6_addr ignored{};
  return ::inet_pton(family, host.c_str(), &ignored) == 1;
}

bool is_word(std::string_view text, std::string_view punctuation) {
  const auto belongs = [&](unsigned char c) {
    return std::isalnum(c) != 0 || punctuation.find(static_cast<char>(c)) != std::string_view::npos;
  };
  return !text.empty() && std::ranges::all_of(text, belongs);
}

/// A scheme spares a literal address the start-up of the DNS resolver.
std::string uri_of(const Address& address) {
  if (is_literal(AF_INET, address.host)) return "ipv4:" + address.text();
  return (is_literal(AF_INET6, address.host) ? "ipv6:" : "dns:///") + address.text();
}

/// The handshake proves that the server holds the key of its certificate; this says whose key it is.
class PinVerifier final : public tls::ExternalCertificateVerifier {
 public:
  explicit PinVerifier(std::string pin) : pin_(std::move(pin)) {}

  bool Verify(tls::TlsCustomVerificationCheckRequest* request, std::function<void(grpc::Status)>,
              grpc::Status* verdict) override {
    const grpc::string_ref pem = request->peer_cert();
    if (pin_of({pem.data(), pem.size()}) != pin_)
      *verdict = {grpc::UNAUTHENTICATED, "the server's certificate is not the one that the token names"};
    return true;
  }

  void Cancel(tls::TlsCustomVerificationCheckRequest*) override {}

 private:
  const std::string pin_;
};

std::shared_ptr<grpc::ChannelCredentials> credentials_for(const Address& address, const std::string& token) {
  if (token.size() > kMaxTokenBytes || !is_word(token, "._-+/="))
    throw InputError("the token for {} is not a token: it must be one word", address.text());
  const std::size_t separator = token.find(kPinSeparator);
  if (separator == std::string::npos) {
    if (address.is_loopback()) return grpc::InsecureChannelCredentials();
    throw InputError(
        "the token is that of a job that listens on its own host only, so it is not sent to {}; use "
        "127.0.0.1 on that host, or start the job with api_address",
        address.text());
  }
  tls::TlsChannelCredentialsOptions options;
  options.set_verify_server_certs(false);
  options.set_check_call_host(false);
  options.set_certificate_verifier(
      tls::ExternalCertificateVerifier::Create<PinVerifier>(token.substr(separator + 1)));
  return tls::TlsCredentials(options);
}

grpc::ChannelArguments arguments_for(const ChannelOptions& options) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 800);
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  if (options.silence_limit) {
    // A ping goes out after a quarter of the limit, and has the rest of it to come back.
    const int limit =
        static_cast<int>(std::clamp<std::int64_t>(options.silence_limit->count(), 400, 1 << 30));
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, limit / 4);
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, limit - limit / 4);
    arguments.SetInt("grpc.http2.ping_timeout_ms", limit - limit / 4);
    arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  }
  return arguments;
}

}  // namespace

std::optional<std::string> pin_of(std::string_view pem) {
  const std::unique_ptr<BIO, decltype(&BIO_free)> in(
      BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free);
  const std::unique_ptr<X509, decltype(&X509_free)> certificate(
      in ? PEM_read_bio_X509(in.get(), nullptr, nullptr, nullptr) : nullptr, X509_free);
  std::array<unsigned char, 32> digest{};
  if (!certificate || X509_pubkey_digest(certificate.get(), EVP_sha256(), digest.data(), nullptr) != 1)
    return std::nullopt;
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

std::optional<Address> Address::parse(std::string_view text) {
  Address address{.host = std::string(text)};
  if (is_literal(AF_INET6, address.host)) return address;
  if (const std::size_t colon = text.rfind(':'); colon != std::string_view::npos && !text.ends_with(']')) {
    address.port = to_number<int>(text.substr(colon + 1)).value_or(-1);
    if (address.port < 0 || address.port > 65535) return std::nullopt;
    address.host.resize(colon);
  }
  if (address.host.starts_with('[') && address.host.ends_with(']')) {
    address.host = address.host.substr(1, address.host.size() - 2);
    return is_literal(AF_INET6, address.host) ? std::optional(address) : std::nullopt;
  }
  return is_word(address.host, "._-") ? std::optional(address) : std::nullopt;
}

std::string Address::text() const {
  if (host.find(':') == std::string::npos) return fmt::format("{}:{}", host, port);
  return fmt::format("[{}]:{}", host, port);
}

Channel::Channel(const std::string& address, std::string token, const ChannelOptions& options)
    : token_(std::move(token)) {
  const std::optional<Address> server = Address::parse(address);
  if (!server || server->port == 0) throw InputError("'{}' is not a host:port", address);
  channel_ =
      grpc::CreateCustomChannel(uri_of(*server), credentials_for(*server, token_), arguments_for(options));
}

std::unique_ptr<grpc::ClientContext> Channel::new_call() const {
  auto context = std::make_unique<grpc::ClientContext>();
  context->AddMetadata(kAuthorizationKey, bearer(token_));
  return context;
}

}  // namespace shardrun::protocol
