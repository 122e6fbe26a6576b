#pragma once

#include <array>
#include <filesystem>
#include <string>

namespace shardrun::launcher {

/// A certificate and its key, as PEM.
struct Identity {
  std::string certificate;
  std::string private_key;
};

using KeySeed = std::array<unsigned char, 32>;

/// A self-signed certificate whose P-256 key is a function of `seed`. For clients that check names, it has
/// "shardrun", this host's name, the loopback interface's, and `host` unless that is empty.
Identity make_identity(const KeySeed& seed, const std::string& host);

/// Throws InputError unless the files hold a certificate that is in date, and its key.
Identity read_identity(const std::filesystem::path& certificate, const std::filesystem::path& key);

}  // namespace shardrun::launcher
