#include "runtime/hub/remote.h"

#include <algorithm>
#include <cstdlib>
#include <regex>
#include <set>
#include <thread>
#include <utility>

#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/base/input_limits.h"
#include "runtime/hub/cache.h"

namespace shardrun::hub {
namespace {

using namespace std::chrono_literals;

using Clock = std::chrono::steady_clock;

/// The waits between attempts double up to kLongestBackOff, and add up to 24 s, as huggingface_hub's do.
constexpr int kAttempts = 8;
constexpr auto kLongestBackOff = 8000ms;
constexpr auto kBriefPatience = 2s;
/// How long the hub may be silent when the cache can stand in, whatever HF_HUB_ETAG_TIMEOUT allows.
constexpr auto kBriefTimeout = 10s;
/// The hub counts requests in windows of five minutes.
constexpr auto kLongestWait = 1h;
constexpr int kMaxHops = 10;
constexpr const char* kOfflineHint = "set HF_HUB_OFFLINE=1 to make do with the cache";

std::string without_password(const std::string& url) {
  return std::regex_replace(url, std::regex("//[^/]*@"), "//", std::regex_constants::format_first_only);
}

std::string unquoted(std::string etag) {
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

}  // namespace

Remote::Remote(const Settings& settings, Kind kind, std::string id, Progress progress, Notify notify)
    : endpoint_(settings.endpoint),
      shown_endpoint_(without_password(settings.endpoint)),
      kind_(kind),
      id_(std::move(id)),
      page_(kind == Kind::kModel ? id_ : "datasets/" + id_),
      has_token_(!settings.token.empty()),
      timeout_(settings.metadata_timeout),
      progress_(std::move(progress)),
      notify_(std::move(notify)),
      http_(settings) {}

FileInfo Remote::describe(const std::string& revision, const std::string& name, Patience patience) {
  std::string url =
      fmt::format("{}/{}/resolve/{}/{}", endpoint_, page_, url_escape(revision), url_escape(name, "/"));
  const auto timeout = patience == Patience::kBrief ? std::min(timeout_, kBriefTimeout) : timeout_;
  const Http::Outcome outcome =
      ask(url, [&](const std::string& place) { return http_.head(place, timeout); }, patience);
  if (outcome.status >= 200 && outcome.status < 400) return read_headers(url, outcome);

  const std::string code = http_.header("X-Error-Code");
  if (code == "RevisionNotFound") return {.no_such_revision = true};
  if (outcome.status != 404 || (!code.empty() && code != "EntryNotFound")) fail(name, outcome);
  const std::string commit = http_.header("X-Repo-Commit");
  return {.no_such_entry = !code.empty(), .commit = is_plain_name(commit) ? commit : ""};
}

std::vector<std::string> Remote::list(const std::string& revision, const std::string& subfolder) {
  std::string url = fmt::format("{}/api/{}/{}/tree/{}/{}", endpoint_, plural_of(kind_), id_,
                                url_escape(revision), url_escape(subfolder));
  std::string text;
  const Http::Outcome outcome =
      ask(url, [&](const std::string& place) { return http_.read(place, text); }, Patience::kFull);
  std::vector<std::string> names;
  if (outcome.status == 404 && http_.header("X-Error-Code") == "EntryNotFound") return names;
  if (outcome.status != 200) throw InputError("{}", outcome.cause);
  check_json_limits(text, "the hub's list of files");
  nlohmann::json entries = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!entries.is_array()) throw InputError("the answer is no list");
  for (nlohmann::json& entry : entries) {
    if (!entry.is_object() || entry["type"] != "file" || !entry["path"].is_string()) continue;
    if (std::string name = entry["path"]; lies_in(name, subfolder)) names.push_back(std::move(name));
  }
  return names;
}

nlohmann::json Remote::call_api(const std::string& path, Patience patience) {
  std::string url = fmt::format("{}/api/{}/{}/{}", endpoint_, plural_of(kind_), id_, path);
  std::string text;
  const Http::Outcome outcome =
      ask(url, [&](const std::string& place) { return http_.read(place, text); }, patience);
  if (outcome.status == 404) return nullptr;
  if (outcome.status != 200) fail("the list of files", outcome);
  check_json_limits(text, "the hub's list of files");
  return nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
}

std::string Remote::commit_of(const std::string& revision, Patience patience) {
  nlohmann::json info = call_api("revision/" + url_escape(revision), patience);
  if (!info.is_object() || !info["sha"].is_string() || !is_plain_name(info["sha"].get<std::string>()))
    fail_not_found();
  return info["sha"].get<std::string>();
}

bool Remote::list_below(const std::string& commit, const std::string& folder,
                        std::vector<std::string>& names) {
  const std::string path =
      fmt::format("tree/{}{}{}", commit, folder.empty() ? "" : "/", url_escape(folder, "/"));
  // The link to the next page may name another host, which must not get the token. So only its query is used.
  const std::regex next_page(R"(<[^>?]*(\?[^>]*)>\s*;\s*rel="?next)");
  std::set<std::string> asked;
  std::vector<std::string> folders;
  bool is_recursive = false;
  for (std::string query = "?recursive=true"; !query.empty();) {
    nlohmann::json entries = call_api(path + query, Patience::kFull);
    if (entries.is_null() && asked.empty()) return false;
    if (!entries.is_array() || !asked.insert(query).second)
      fail("the list of files", {.cause = "the answer is no list"});
    for (nlohmann::json& entry : entries) {
      if (!entry.is_object() || !entry["path"].is_string()) continue;
      const auto name = entry["path"].get<std::string>();
      if (!stays_inside(name) || name.find('\n') != std::string::npos) continue;
      is_recursive = is_recursive || !lies_in(name, folder);
      (entry["type"] == "directory" ? folders : names).push_back(name);
    }
    progress_("listing " + id_, std::ssize(names), 0);
    const std::string links = http_.header("Link").substr(0, 4000);
    std::smatch match;
    query = std::regex_search(links, match, next_page) ? match.str(1) : "";
  }
  // Some mirrors list one folder at a time.
  for (const std::string& below : is_recursive ? std::vector<std::string>() : folders) {
    if (!list_below(commit, below, names))
      fail("the list of files", {.cause = "it lacks the folder " + below});
  }
  return true;
}

std::optional<std::vector<std::string>> Remote::list_all(const std::string& commit) {
  std::vector<std::string> names;
  if (list_below(commit, "", names)) return names;
  // Some mirrors have only the repository's description, which also lists the files.
  nlohmann::json info = call_api("revision/" + commit, Patience::kFull);
  if (!info.is_object() || !info["siblings"].is_array()) return std::nullopt;
  for (nlohmann::json& file : info["siblings"]) {
    const bool is_named = file.is_object() && file["rfilename"].is_string();
    const std::string name = is_named ? file["rfilename"].get<std::string>() : "";
    if (stays_inside(name) && name.find('\n') == std::string::npos) names.push_back(name);
  }
  return names;
}

Http::Outcome Remote::ask(std::string& url, const Send& send, Patience patience) {
  const std::string first = url;
  Clock::time_point start = Clock::now();
  for (int failures = 1;; ++failures) {
    url = first;
    Http::Outcome outcome = follow_within_hub(url, send);
    asks_to_wait_ = outcome.transient && requested_wait(outcome) > 0s;
    const bool brief = patience == Patience::kBrief && !asks_to_wait_;
    const auto limit = brief ? start + kBriefPatience - Clock::now() : kLongestWait;
    if (!back_off(outcome, failures, limit)) return outcome;
    if (asks_to_wait_) start = Clock::now();
  }
}

Http::Outcome Remote::follow_within_hub(std::string& url, const Send& send) {
  for (int hops = 0; hops < kMaxHops; ++hops) {
    Http::Outcome outcome = send(url);
    const std::string next = http_.redirect();
    if (next.empty() || !leads_to_hub(url, next)) return outcome;
    url = next;
  }
  return {.cause = "too many redirects"};
}

/// The hub redirects to itself for a renamed repository, and a mirror to its https address or to the hub.
/// A redirect to a file server describes the file in its own headers, and the token must not follow it.
bool Remote::leads_to_hub(const std::string& from, const std::string& to) const {
  const auto has = [&](const char* name) { return !http_.header(name).empty(); };
  const Origin here = origin_of(from);
  const Origin there = origin_of(to);
  if (here == there) return !has("X-Linked-Etag") || !has("X-Linked-Size");
  if (has("X-Repo-Commit") && (has("X-Linked-Etag") || has("ETag"))) return false;
  if (there.scheme != "https") return here.scheme == there.scheme && here.host == there.host;
  return there.host == here.host || there.host == "huggingface.co" || there.host == "hf.co";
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

void Remote::download(const std::string& name, const FileInfo& info, const File& partial) {
  const std::string what = "downloading " + name;
  const auto write = [&](std::int64_t offset, std::string_view bytes) {
    const std::int64_t end = offset + std::ssize(bytes);
    if (offset > partial.size() || (info.size && end > *info.size)) {
      std::filesystem::resize_file(partial.path(), 0);
      throw InputError("{} sent other bytes of {} than it announced; try again, and check any proxy",
                       shown_endpoint_, name);
    }
    partial.write_at(offset, std::as_bytes(std::span(bytes)));
    progress_(what, end, info.size.value_or(0));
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
    if (!back_off(outcome, failures, kLongestWait)) fail(name, outcome);
  }
}

std::chrono::seconds Remote::requested_wait(const Http::Outcome& outcome) const {
  // As in "resolvers";r=0;t=55: no request is left for another 55 s.
  const std::string limit = http_.header("RateLimit").substr(0, 1000);
  std::smatch match;
  const bool spent = outcome.status == 429 &&
                     std::regex_search(limit, match, std::regex(R"(;\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+))"));
  constexpr long kLimit = 1'000'000;
  if (!spent) return std::clamp(http_.retry_after(), 0s, std::chrono::seconds(kLimit));
  // The time left in the window is rounded down.
  return std::chrono::seconds(std::min(std::strtol(match.str(1).c_str(), nullptr, 10), kLimit) + 1);
}

bool Remote::back_off(const Http::Outcome& outcome, int failures, std::chrono::nanoseconds limit) const {
  if (!outcome.transient || failures >= kAttempts) return false;
  const std::chrono::seconds requested = requested_wait(outcome);
  const auto wait =
      std::max<std::chrono::milliseconds>(requested, std::min(125ms * (1 << failures), kLongestBackOff));
  if (wait > limit) return false;
  if (wait >= kBriefPatience) {
    const char* hint = outcome.status == 429 && !has_token_ ? "; with HF_TOKEN the limit is higher" : "";
    notify_(fmt::format("{}: {}; trying again in {} s{}", shown_endpoint_,
                        outcome.status == 429 ? "its rate limit is reached" : outcome.cause, wait / 1s,
                        hint));
  }
  const std::string what = "waiting for " + shown_endpoint_;
  for (auto waited = 0ms; waited < wait; waited += 250ms) {
    progress_(what, waited / 250ms, wait / 250ms);
    std::this_thread::sleep_for(250ms);
  }
  return true;
}

void Remote::fail_damaged(const std::string& name, const FileInfo& info) const {
  throw InputError(
      "{} of {} from {} does not have the hash {} that was announced for it; check HF_ENDPOINT and any proxy",
      name, id_, shown_endpoint_, info.etag);
}

void Remote::fail_not_found() const {
  throw InputError(
      "{0:?} is neither a folder nor a {1} on {2}; check the name, and for a private {1} {3}, or {4}", id_,
      noun_of(kind_), shown_endpoint_, has_token_ ? "that HF_TOKEN is valid and may read it" : "set HF_TOKEN",
      kOfflineHint);
}

void Remote::fail(const std::string& name, const Http::Outcome& outcome) const {
  const std::string code = http_.header("X-Error-Code");
  if (code == "GatedRepo") {
    throw InputError("{} is gated; ask for access at {}/{}, and {}. Or {}", id_, shown_endpoint_, page_,
                     has_token_ ? "check that HF_TOKEN is that account's" : "set HF_TOKEN", kOfflineHint);
  }
  if (code == "RepoNotFound" || outcome.status == 401 || outcome.status == 403) fail_not_found();
  const std::string remedy = outcome.status == 429
                                 ? fmt::format("its rate limit is reached, so {}try again later",
                                               has_token_ ? "" : "set HF_TOKEN or ")
                                 : "check the network, HF_ENDPOINT, HTTPS_PROXY and SSL_CERT_FILE";
  throw InputError("cannot get {} of {} from {}: {}; {}. Or use a local folder, or {}", name, id_,
                   shown_endpoint_, outcome.cause, remedy, kOfflineHint);
}

}  // namespace shardrun::hub
