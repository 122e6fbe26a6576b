#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "runtime/hub/settings.h"

namespace shardrun::hub {

/// One connection's worth of HTTP. The token goes only to the host, port and scheme of the URL asked for.
class Http {
 public:
  struct Outcome {
    /// 0 when no whole answer came.
    long status = 0;
    /// For a message: the status, or what went wrong.
    std::string cause;
    /// Trying again may help.
    bool transient = false;
  };

  /// Takes bytes of the body, with their offset in the whole file.
  using Sink = std::function<void(std::int64_t offset, std::string_view bytes)>;

  explicit Http(Settings settings);

  /// These two follow no redirect.
  Outcome head(const std::string& url, std::chrono::seconds timeout);
  Outcome read(const std::string& url, std::string& text);
  /// Asks for the bytes from `offset` on; a server may send all. Only a successful answer reaches `sink`.
  Outcome get(const std::string& url, std::int64_t offset, const Sink& sink);

  /// Of the last answer; empty when it has none.
  std::string header(const char* name) const;
  /// Where the last answer redirects to, as a whole URL.
  std::string redirect() const;
  /// The last answer's Retry-After, whether seconds or a date; 0 when it has none.
  std::chrono::seconds retry_after() const;

 private:
  Outcome receive(const std::string& url, const Sink& sink);
  Outcome perform(const std::string& url, std::chrono::seconds timeout);

  Settings settings_;
  std::unique_ptr<void, void (*)(void*)> handle_;
};

struct Origin {
  std::string scheme;
  /// In lower case.
  std::string host;
  std::string port;

  bool operator==(const Origin&) const = default;
};
/// All empty for what is not a URL.
Origin origin_of(const std::string& url);

/// Percent-encodes all but letters, digits, "-._~" and the characters in `keep`.
std::string url_escape(std::string_view text, std::string_view keep = "");

}  // namespace shardrun::hub
