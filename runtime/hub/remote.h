#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "runtime/base/files.h"
#include "runtime/base/progress.h"
#include "runtime/hub/http.h"
#include "runtime/hub/hub.h"

namespace shardrun::hub {

struct FileInfo {
  bool exists = false;
  /// The hub said "no such entry", which a mirror's or a proxy's 404 may not mean.
  bool no_such_entry = false;
  bool no_such_revision = false;
  /// May be empty for a file that does not exist.
  std::string commit;
  /// Names the content.
  std::string etag;
  std::optional<std::int64_t> size;
  std::string url;
};

/// How long to keep retrying after a transient failure. kBrief is for when the cache can stand in. Both
/// honour a wait that the hub asks for.
enum class Patience { kBrief, kFull };

/// One repository on the hub. Everything here throws InputError.
class Remote {
 public:
  Remote(const Settings& settings, Kind kind, std::string id, Progress progress, Notify notify);

  FileInfo describe(const std::string& revision, const std::string& name, Patience patience);
  /// The files directly in a subfolder.
  std::vector<std::string> list(const std::string& revision, const std::string& subfolder);
  /// The files at any depth. Unset if the hub does not have the commit.
  std::optional<std::vector<std::string>> list_all(const std::string& commit);
  std::string commit_of(const std::string& revision, Patience patience);
  /// Completes `partial`, which holds the start of the file.
  void download(const std::string& name, const FileInfo& info, const File& partial);

  /// Whether the last question ended with the hub still naming a time to come back.
  bool asks_to_wait() const { return asks_to_wait_; }

  [[noreturn]] void fail_not_found() const;
  [[noreturn]] void fail_damaged(const std::string& name, const FileInfo& info) const;

 private:
  using Send = std::function<Http::Outcome(const std::string& url)>;

  /// `path` follows the repository's own in the API. Null if the answer is 404.
  nlohmann::json call_api(const std::string& path, Patience patience);
  /// Returns false if the hub has no such folder.
  bool list_below(const std::string& commit, const std::string& folder, std::vector<std::string>& names);

  /// Both leave in `url` the place that answered.
  Http::Outcome ask(std::string& url, const Send& send, Patience patience);
  Http::Outcome follow_within_hub(std::string& url, const Send& send);
  bool leads_to_hub(const std::string& from, const std::string& to) const;
  FileInfo read_headers(const std::string& url, const Http::Outcome& outcome) const;
  /// How long the last answer asks us to stay away.
  std::chrono::seconds requested_wait(const Http::Outcome& outcome) const;
  /// Waits, unless that would take more than `limit`, and returns whether to try again.
  bool back_off(const Http::Outcome& outcome, int failures, std::chrono::nanoseconds limit) const;
  [[noreturn]] void fail(const std::string& name, const Http::Outcome& outcome) const;

  std::string endpoint_;
  /// Without a password.
  std::string shown_endpoint_;
  Kind kind_;
  std::string id_;
  /// Its page on the hub, without the endpoint.
  std::string page_;
  bool has_token_;
  std::chrono::seconds timeout_;
  bool asks_to_wait_ = false;
  Progress progress_;
  Notify notify_;
  Http http_;
};

}  // namespace shardrun::hub
