#include "launcher/security/certificate.h"

#include <memory>

#include <arpa/inet.h>
#include <openssl/core_names.h>
#include <openssl/ec.h>
#include <openssl/param_build.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include "launcher/system/this_host.h"
#include "proto/channel.h"
#include "runtime/base/error.h"
#include "runtime/base/files.h"

namespace shardrun::launcher {
namespace {

constexpr const char* kName = "shardrun";
constexpr long kDaySeconds = 24L * 60 * 60;

template <auto kFree>
struct Free {
  void operator()(auto* object) const { kFree(object); }
};

template <typename T, auto kFree>
using Owned = std::unique_ptr<T, Free<kFree>>;
using Key = Owned<EVP_PKEY, EVP_PKEY_free>;
using Certificate = Owned<X509, X509_free>;
using Buffer = Owned<BIO, BIO_free>;

void require(bool done) {
  if (!done) throw Error("OpenSSL cannot make a P-256 key and its certificate");
}

Key key_from(const KeySeed& seed) {
  const Owned<EC_GROUP, EC_GROUP_free> curve(EC_GROUP_new_by_curve_name(NID_X9_62_prime256v1));
  const Owned<BN_CTX, BN_CTX_free> scratch(BN_CTX_new());
  const Owned<BIGNUM, BN_clear_free> scalar(BN_bin2bn(seed.data(), std::ssize(seed), nullptr));
  require(curve && scratch && scalar &&
          BN_nnmod(scalar.get(), scalar.get(), EC_GROUP_get0_order(curve.get()), scratch.get()));
  const Owned<EC_POINT, EC_POINT_free> point(EC_POINT_new(curve.get()));
  std::array<unsigned char, 65> public_key{};
  require(point && EC_POINT_mul(curve.get(), point.get(), scalar.get(), nullptr, nullptr, scratch.get()) &&
          EC_POINT_point2oct(curve.get(), point.get(), POINT_CONVERSION_UNCOMPRESSED, public_key.data(),
                             public_key.size(), scratch.get()) == public_key.size());

  const Owned<OSSL_PARAM_BLD, OSSL_PARAM_BLD_free> parts(OSSL_PARAM_BLD_new());
  require(parts &&
          OSSL_PARAM_BLD_push_utf8_string(parts.get(), OSSL_PKEY_PARAM_GROUP_NAME, SN_X9_62_prime256v1, 0) &&
          OSSL_PARAM_BLD_push_BN(parts.get(), OSSL_PKEY_PARAM_PRIV_KEY, scalar.get()) &&
          OSSL_PARAM_BLD_push_octet_string(parts.get(), OSSL_PKEY_PARAM_PUB_KEY, public_key.data(),
                                           public_key.size()));
  const Owned<OSSL_PARAM, OSSL_PARAM_free> parameters(OSSL_PARAM_BLD_to_param(parts.get()));
  const Owned<EVP_PKEY_CTX, EVP_PKEY_CTX_free> maker(EVP_PKEY_CTX_new_from_name(nullptr, "EC", nullptr));
  EVP_PKEY* key = nullptr;
  require(parameters && maker && EVP_PKEY_fromdata_init(maker.get()) == 1 &&
          EVP_PKEY_fromdata(maker.get(), &key, EVP_PKEY_KEYPAIR, parameters.get()) == 1);
  return Key(key);
}

std::string alternative_names(const std::string& host) {
  std::string names = fmt::format("DNS:{},DNS:localhost,IP:127.0.0.1,IP:::1", kName);
  for (const std::string& name : {host_name(), host}) {
    if (!protocol::Address::parse(name)) continue;
    in6_addr ignored{};
    const bool literal = ::inet_pton(AF_INET, name.c_str(), &ignored) == 1 ||
                         ::inet_pton(AF_INET6, name.c_str(), &ignored) == 1;
    names += fmt::format(",{}:{}", literal ? "IP" : "DNS", name);
  }
  return names;
}

void add_extension(X509* certificate, int kind, const std::string& value) {
  const Owned<X509_EXTENSION, X509_EXTENSION_free> extension(
      X509V3_EXT_conf_nid(nullptr, nullptr, kind, value.c_str()));
  require(extension && X509_add_ext(certificate, extension.get(), -1));
}

Certificate self_signed(EVP_PKEY* key, const std::string& host) {
  Certificate certificate(X509_new());
  X509* raw = certificate.get();
  const Owned<X509_NAME, X509_NAME_free> name(X509_NAME_new());
  // It dates from yesterday, for clients whose clock is behind.
  require(certificate && name && X509_set_version(raw, X509_VERSION_3) &&
          ASN1_INTEGER_set(X509_get_serialNumber(raw), 1) &&
          X509_NAME_add_entry_by_txt(name.get(), "CN", MBSTRING_ASC,
                                     reinterpret_cast<const unsigned char*>(kName), -1, -1, 0) &&
          X509_set_subject_name(raw, name.get()) && X509_set_issuer_name(raw, name.get()) &&
          X509_gmtime_adj(X509_getm_notBefore(raw), -kDaySeconds) &&
          X509_gmtime_adj(X509_getm_notAfter(raw), 3650 * kDaySeconds) && X509_set_pubkey(raw, key));
  add_extension(raw, NID_subject_alt_name, alternative_names(host));
  add_extension(raw, NID_ext_key_usage, "serverAuth");
  require(X509_sign(raw, key, EVP_sha256()) > 0);
  return certificate;
}

std::string pem_from(const auto& write) {
  const Buffer out(BIO_new(BIO_s_mem()));
  require(out && write(out.get()) == 1);
  char* data = nullptr;
  const long size = BIO_get_mem_data(out.get(), &data);
  return {data, static_cast<std::size_t>(size)};
}

Buffer reading(const std::string& text) {
  return Buffer(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
}

/// One file may hold both the key and the certificates, and the certificates are made public.
std::string certificates_in(const std::string& pem) {
  const Buffer in = reading(pem);
  std::string chain;
  while (const Certificate next{PEM_read_bio_X509(in.get(), nullptr, nullptr, nullptr)})
    chain += pem_from([&](BIO* out) { return PEM_write_bio_X509(out, next.get()); });
  return chain;
}

}  // namespace

Identity make_identity(const KeySeed& seed, const std::string& host) {
  const Key key = key_from(seed);
  const Certificate certificate = self_signed(key.get(), host);
  return {.certificate = pem_from([&](BIO* out) { return PEM_write_bio_X509(out, certificate.get()); }),
          .private_key = pem_from([&](BIO* out) {
            return PEM_write_bio_PrivateKey(out, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
          })};
}

Identity read_identity(const std::filesystem::path& certificate, const std::filesystem::path& key) {
  if (certificate.empty() || key.empty())
    throw InputError("tls_certificate and tls_key go together; give both, or neither to have them made");
  Identity identity{.certificate = certificates_in(read_file(certificate)), .private_key = read_file(key)};
  const Certificate leaf(PEM_read_bio_X509(reading(identity.certificate).get(), nullptr, nullptr, nullptr));
  if (!leaf) throw InputError("tls_certificate {} holds no PEM certificate", certificate.string());
  if (X509_cmp_current_time(X509_get0_notAfter(leaf.get())) < 0)
    throw InputError("tls_certificate {} has expired", certificate.string());
  // OpenSSL would otherwise ask on the terminal.
  const auto no_passphrase = [](char*, int, int, void*) { return -1; };
  const Key secret(
      PEM_read_bio_PrivateKey(reading(identity.private_key).get(), nullptr, no_passphrase, nullptr));
  if (!secret) throw InputError("tls_key {} holds no PEM key without a passphrase", key.string());
  if (X509_check_private_key(leaf.get(), secret.get()) != 1)
    throw InputError("tls_key {} is not the key of tls_certificate {}", key.string(), certificate.string());
  return identity;
}

}  // namespace shardrun::launcher
