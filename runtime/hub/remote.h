#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "runtime/base/files.h"
#include "runtime/base/progress.h"
#include "runtime/hub/http.h"

namespace shardrun::hub {

struct FileInfo {
  bool exists = false;
  /// May be empty for a file that does not exist.
  std::string commit;
  /// Names the content.
  std::string etag;
  std::optional<std::int64_t> size;
  std::string url;
};

/// One repository on the hub. Everything here throws InputError.
class Remote {
 public:
  Remote(const Settings& settings, std::string id);

  /// Without `patient`, it tries only once.
  FileInfo describe(const std::string& revision, const std::string& name, bool patient = true);
  /// Completes `partial`, which holds the start of the file.
  void download(const std::string& name, const FileInfo& info, const File& partial, const Progress& progress);

  [[noreturn]] void fail_not_found() const;

 private:
  Http::Outcome head_within_hub(std::string url);
  FileInfo read_headers(const std::string& url, const Http::Outcome& outcome) const;
  /// Waits, and returns whether to try again.
  bool back_off(const Http::Outcome& outcome, int failures) const;
  [[noreturn]] void fail(const std::string& name, const Http::Outcome& outcome) const;

  std::string endpoint_;
  /// Without a password.
  std::string shown_endpoint_;
  std::string id_;
  bool has_token_;
  Http http_;
};

}  // namespace shardrun::hub
