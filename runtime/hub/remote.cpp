#include "runtime/hub/remote.h"

#include <algorithm>
#include <cstdlib>
#include <thread>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/hub/cache.h"

namespace shardrun::hub {
namespace {

using namespace std::chrono_literals;

constexpr int kAttempts = 5;
constexpr int kMaxHops = 10;

/// "https://host:port/", given any URL there.
std::string origin_of(const std::string& url) {
  return url.substr(0, url.find('/', url.find("//") + 2)) + "/";
}

std::string without_password(std::string url) {
  const std::size_t host = url.find("//") + 2;
  const std::size_t at = origin_of(url).rfind('@');
  return at == std::string::npos || at < host ? url : url.erase(host, at + 1 - host);
}

std::string unquoted(std::string etag) {
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

}  // namespace

Remote::Remote(const Settings& settings, std::string id)
    : endpoint_(settings.endpoint),
      shown_endpoint_(without_password(settings.endpoint)),
      id_(std::move(id)),
      has_token_(!settings.token.empty()),
      http_(settings) {}

FileInfo Remote::describe(const std::string& revision, const std::string& name, bool patient) {
  const std::string url =
      fmt::format("{}/{}/resolve/{}/{}", endpoint_, id_, url_escape(revision), url_escape(name, "/"));
  Http::Outcome outcome = head_within_hub(url);
  for (int failures = 1; patient && back_off(outcome, failures); ++failures) outcome = head_within_hub(url);
  if (outcome.status >= 200 && outcome.status < 400) return read_headers(url, outcome);

  const std::string code = http_.header("X-Error-Code");
  if (code == "RevisionNotFound") {
    throw InputError("{} has no branch, tag or commit {:?}; check model_revision", id_, revision);
  }
  if (outcome.status != 404 || code == "RepoNotFound" || code == "GatedRepo") fail(name, outcome);
  const std::string commit = http_.header("X-Repo-Commit");
  return {.commit = is_plain_name(commit) ? commit : ""};
}

/// The hub redirects to itself for a renamed repository, and to a file server for a large file. The first
/// is followed; the second describes the file in its own headers.
Http::Outcome Remote::head_within_hub(std::string url) {
  for (int hops = 0; hops < kMaxHops; ++hops) {
    Http::Outcome outcome = http_.head(url);
    url = http_.redirect();
    const bool described = !http_.header("X-Linked-Etag").empty() && !http_.header("X-Linked-Size").empty();
    if (described || !url.starts_with(origin_of(endpoint_))) return outcome;
  }
  return {.cause = "too many redirects"};
}

FileInfo Remote::read_headers(const std::string& url, const Http::Outcome& outcome) const {
  const std::string linked_etag = http_.header("X-Linked-Etag");
  FileInfo info{.exists = true,
                .commit = http_.header("X-Repo-Commit"),
                .etag = unquoted(linked_etag.empty() ? http_.header("ETag") : linked_etag),
                .url = url};
  // Both become names in the cache.
  if (!is_plain_name(info.commit) || !is_plain_name(info.etag)) {
    throw InputError(
        "{} does not answer as a model hub does: X-Repo-Commit is {:?} and ETag {:?}; check HF_ENDPOINT and "
        "any proxy",
        shown_endpoint_, info.commit, info.etag);
  }
  std::string size = http_.header("X-Linked-Size");
  if (size.empty() && outcome.status == 200) size = http_.header("Content-Length");
  if (!size.empty()) info.size = std::strtoll(size.c_str(), nullptr, 10);
  return info;
}

void Remote::download(const std::string& name, const FileInfo& info, const File& partial,
                      const Progress& progress) {
  const std::string what = "downloading " + name;
  const auto write = [&](std::int64_t offset, std::string_view bytes) {
    const std::int64_t end = offset + std::ssize(bytes);
    if (offset > partial.size() || (info.size && end > *info.size)) {
      std::filesystem::resize_file(partial.path(), 0);
      throw InputError("{} sent other bytes of {} than it announced; try again, and check any proxy",
                       shown_endpoint_, name);
    }
    partial.write_at(offset, std::as_bytes(std::span(bytes)));
    progress(what, end, info.size.value_or(0));
  };
  // Without a size there is no telling how much of what is there is right.
  if (!info.size || partial.size() > *info.size) std::filesystem::resize_file(partial.path(), 0);
  for (int failures = 0; partial.size() != info.size;) {
    const std::int64_t before = partial.size();
    Http::Outcome outcome = http_.get(info.url, before, write);
    if (outcome.status == 200 || outcome.status == 206) {
      if (!info.size || partial.size() == info.size) return;
      outcome = {.cause = fmt::format("it sent {} of {} bytes", partial.size(), *info.size),
                 .transient = true};
    }
    failures = partial.size() > before ? 1 : failures + 1;
    if (!back_off(outcome, failures)) fail(name, outcome);
  }
}

bool Remote::back_off(const Http::Outcome& outcome, int failures) const {
  if (!outcome.transient || failures >= kAttempts) return false;
  const std::chrono::seconds asked(
      std::clamp(std::strtol(http_.header("Retry-After").c_str(), nullptr, 10), 0L, 60L));
  std::this_thread::sleep_for(std::max<std::chrono::milliseconds>(asked, 125ms * (1 << failures)));
  return true;
}

void Remote::fail_not_found() const {
  throw InputError("{:?} is neither a folder nor a model on {}; check the name, and for a private model {}",
                   id_, shown_endpoint_,
                   has_token_ ? "that HF_TOKEN is valid and may read it" : "set HF_TOKEN");
}

void Remote::fail(const std::string& name, const Http::Outcome& outcome) const {
  const std::string code = http_.header("X-Error-Code");
  if (code == "GatedRepo") {
    throw InputError("{} is gated; ask for access at {}/{}, and {}", id_, shown_endpoint_, id_,
                     has_token_ ? "check that HF_TOKEN is that account's" : "set HF_TOKEN");
  }
  if (code == "RepoNotFound" || outcome.status == 401 || outcome.status == 403) fail_not_found();
  throw InputError(
      "cannot get {} of {} from {}: {}; check the network, HF_ENDPOINT, HTTPS_PROXY and SSL_CERT_FILE, or "
      "use a local folder",
      name, id_, shown_endpoint_, outcome.cause);
}

}  // namespace shardrun::hub
