#include "runtime/hub/http.h"

#include <array>
#include <cctype>
#include <cstdlib>
#include <ctime>
#include <exception>
#include <optional>
#include <utility>

#include <curl/curl.h>

#include "runtime/base/error.h"
#include "runtime/base/input_limits.h"
#include "runtime/base/text.h"

namespace shardrun::hub {
namespace {

constexpr long kConnectSeconds = 10;
constexpr long kMaxRedirects = 10;

long status_of(CURL* handle) {
  long status = 0;
  curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &status);
  return status;
}

bool is_setup_fault(CURLcode code) {
  return code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE ||
         code == CURLE_UNSUPPORTED_PROTOCOL || code == CURLE_URL_MALFORMAT ||
         code == CURLE_TOO_MANY_REDIRECTS;
}

/// From "bytes 100-199/200".
std::int64_t range_start(const std::string& range) {
  if (!range.starts_with("bytes "))
    throw InputError("the server sent a part of a file, and did not say which");
  return std::strtoll(&range[6], nullptr, 10);
}

}  // namespace

Http::Http(Settings settings) : settings_(std::move(settings)), handle_(curl_easy_init(), curl_easy_cleanup) {
  if (!handle_) throw Error("cannot start libcurl");
}

Http::Outcome Http::head(const std::string& url, std::chrono::seconds timeout) {
  curl_easy_reset(handle_.get());
  curl_easy_setopt(handle_.get(), CURLOPT_NOBODY, 1L);
  return perform(url, timeout);
}

Http::Outcome Http::read(const std::string& url, std::string& text) {
  curl_easy_reset(handle_.get());
  text.clear();
  return receive(url, [&](std::int64_t /*offset*/, std::string_view bytes) {
    if (text.append(bytes).size() > kMaxJsonBytes) throw InputError("the hub's list of files does not end");
  });
}

Http::Outcome Http::get(const std::string& url, std::int64_t offset, const Sink& sink) {
  CURL* handle = handle_.get();
  curl_easy_reset(handle);
  // libcurl drops the Authorization header when a redirect leaves the first host, port or scheme.
  curl_easy_setopt(handle, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(handle, CURLOPT_MAXREDIRS, kMaxRedirects);
  curl_easy_setopt(handle, CURLOPT_BUFFERSIZE, 1L << 20);
  if (offset > 0) curl_easy_setopt(handle, CURLOPT_RANGE, fmt::format("{}-", offset).c_str());
  return receive(url, sink);
}

Http::Outcome Http::receive(const std::string& url, const Sink& sink) {
  std::optional<std::int64_t> offset;
  // Exceptions must not pass through libcurl.
  std::exception_ptr failure;
  auto take = [&](std::string_view bytes) -> std::size_t {
    const long status = status_of(handle_.get());
    if (status != 200 && status != 206) return bytes.size();
    try {
      if (!offset) offset = status == 206 ? range_start(header("Content-Range")) : 0;
      sink(*offset, bytes);
      *offset += std::ssize(bytes);
      return bytes.size();
    } catch (...) {
      failure = std::current_exception();
      return CURL_WRITEFUNC_ERROR;
    }
  };
  const curl_write_callback write = [](char* bytes, std::size_t /*one*/, std::size_t count, void* context) {
    return (*static_cast<decltype(take)*>(context))({bytes, count});
  };
  curl_easy_setopt(handle_.get(), CURLOPT_WRITEFUNCTION, write);
  curl_easy_setopt(handle_.get(), CURLOPT_WRITEDATA, &take);
  Outcome outcome = perform(url, settings_.download_timeout);
  if (failure) std::rethrow_exception(failure);
  return outcome;
}

Http::Outcome Http::perform(const std::string& url, std::chrono::seconds timeout) {
  CURL* handle = handle_.get();
  // The sizes in the headers must be those of the file.
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      curl_slist_append(nullptr, "Accept-Encoding: identity"), curl_slist_free_all);
  if (!settings_.token.empty()) {
    curl_slist_append(headers.get(), ("Authorization: Bearer " + settings_.token).c_str());
  }
  std::array<char, CURL_ERROR_SIZE> message{};
  curl_easy_setopt(handle, CURLOPT_URL, url.c_str());
  curl_easy_setopt(handle, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(handle, CURLOPT_USERAGENT, "shardrun");
  curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, message.data());
  curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, static_cast<long>(timeout.count()));
  if (!settings_.proxy.empty()) curl_easy_setopt(handle, CURLOPT_PROXY, settings_.proxy.c_str());
  if (!settings_.ca_file.empty()) curl_easy_setopt(handle, CURLOPT_CAINFO, settings_.ca_file.c_str());
  if (!settings_.ca_folder.empty()) curl_easy_setopt(handle, CURLOPT_CAPATH, settings_.ca_folder.c_str());

  const CURLcode code = curl_easy_perform(handle);
  curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, nullptr);
  if (code != CURLE_OK) {
    return {.cause = message[0] != '\0' ? message.data() : curl_easy_strerror(code),
            .transient = !is_setup_fault(code)};
  }
  const long status = status_of(handle);
  return {.status = status,
          .cause = fmt::format("HTTP status {}", status),
          .transient = status == 408 || status == 429 || (status >= 500 && status != 501)};
}

std::string Http::header(const char* name) const {
  curl_header* found = nullptr;
  return curl_easy_header(handle_.get(), name, 0, CURLH_HEADER, -1, &found) == CURLHE_OK ? found->value : "";
}

std::string Http::redirect() const {
  const char* url = nullptr;
  curl_easy_getinfo(handle_.get(), CURLINFO_REDIRECT_URL, &url);
  return url != nullptr ? url : "";
}

std::chrono::seconds Http::retry_after() const {
  const std::string text = header("Retry-After");
  const std::time_t end = curl_getdate(text.c_str(), nullptr);
  if (end < 0) return std::chrono::seconds(std::strtol(text.c_str(), nullptr, 10));
  // The server's clock may differ from ours.
  const std::time_t sent = curl_getdate(header("Date").c_str(), nullptr);
  return std::chrono::seconds(end - (sent < 0 ? std::time(nullptr) : sent));
}

Origin origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), CURLU_GUESS_SCHEME) != CURLUE_OK) return {};
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    curl_url_get(parsed.get(), which, &text, CURLU_DEFAULT_PORT);
    const std::unique_ptr<char, void (*)(void*)> owner(text, curl_free);
    return lower_case(text != nullptr ? text : "");
  };
  return {part(CURLUPART_SCHEME), part(CURLUPART_HOST), part(CURLUPART_PORT)};
}

std::string url_escape(std::string_view text, std::string_view keep) {
  const std::string kept = "-._~" + std::string(keep);
  std::string escaped;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool plain = std::isalnum(byte) != 0 || kept.find(c) != std::string::npos;
    escaped += plain ? std::string(1, c) : fmt::format("%{:02X}", byte);
  }
  return escaped;
}

}  // namespace shardrun::hub
