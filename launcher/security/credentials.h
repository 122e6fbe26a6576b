#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "proto/channel.h"

namespace shardrun::launcher {

/// What a server holds. A client needs only one of the tokens; see the note "Tokens". A token may travel
/// in an owner-only file, on standard input or in the environment, but never in arguments or logs.
struct Credentials {
  std::string token;
  /// Allows status alone.
  std::string read_token;
  /// If not empty, allows a node's agent to join, and nothing else.
  std::string join_token;
  /// PEM. Both are empty for a server without TLS.
  std::string certificate;
  std::string private_key;
};

/// The user's own certificate (with its chain) and key, as PEM; both empty if there are none.
struct TlsFiles {
  std::filesystem::path certificate;
  std::filesystem::path key;
};

/// Fresh credentials for a job that listens on `address`: with the user's certificate if there is one,
/// else without TLS on the loopback interface, else with a certificate made now. Throws InputError.
Credentials make_credentials(const protocol::Address& address, const TlsFiles& files = {});

/// TLS credentials that are the same for all who know `secret`, so a server and its clients prove it to
/// each other without sending it. Those of another `purpose` have nothing in common with them.
/// Throws InputError if the secret is short enough to guess.
Credentials derive_credentials(std::string_view secret, std::string_view purpose, const TlsFiles& files = {});

/// Fresh tokens for a job whose nodes know `secret`. They join with the token of derive_credentials.
Credentials make_joinable_credentials(std::string_view secret, std::string_view purpose,
                                      const TlsFiles& files = {});

/// 256 random bits, in hexadecimal.
std::string make_secret();

/// The one word in a file. Throws InputError if it is missing, or open to other users.
std::string read_secret(const std::filesystem::path& file);

/// As read_secret, but first makes the file and its folders if need be. Several hosts may race to do so.
std::string read_or_make_secret(const std::filesystem::path& file);

/// Compares in a time that depends only on the lengths, so that timing reveals nothing of the secret.
bool is_same_secret(std::string_view given, std::string_view secret);

}  // namespace shardrun::launcher
