#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>

#include "launcher/core/actions.h"
#include "launcher/output/contact.h"
#include "launcher/output/folder_claim.h"
#include "launcher/output/step_log.h"
#include "proto/job_status.h"

namespace shardrun::launcher {

/// What the coordinator writes to a job's output folder. An earlier job's files stay as they are
/// until this one begins to train or ends for a reason other than bad input. Once the claim is lost, nothing
/// more is written or removed.
class OutputFolder {
 public:
  /// Throws InputError if the folder cannot be claimed.
  explicit OutputFolder(const std::filesystem::path& path);
  ~OutputFolder();

  const std::filesystem::path& path() const { return path_; }
  bool is_held() const { return claim_.is_held(); }
  std::int64_t skipped_steps() const { return metrics_.skipped_steps(); }

  void publish(const Contact& contact);
  /// Writes `mark` to a file for as long as the job runs, and adds that to `sights`. An agent that finds it
  /// there sees the same folder as the coordinator.
  void mark(const std::string& mark, protocol::Sights& sights);
  /// Makes the folder this job's, and touches no file but the status and the last failure.
  void begin(const protocol::JobStatus& status);
  /// Makes the folder of logs again, should it have been deleted.
  void prepare_logs() const;
  /// Ignores errors, since a log is no reason to end a job.
  void append_to_log(int rank, const std::string& text);
  void begin_training(const protocol::TrainingBegan& began, const protocol::JobStatus& status);
  void record(const protocol::StepMetrics& metrics);
  /// For a program's steps. The program may keep a metrics.jsonl of its own here, which is then left alone,
  /// and a record that cannot be written is no reason to end it. Returns a line for the console on giving up.
  std::optional<std::string> record_if_possible(const protocol::StepMetrics& metrics);
  void record(const protocol::Evaluation& evaluation);
  /// Makes the metrics as durable as the checkpoint that covers them.
  void checkpoint_saved() const { metrics_.sync(); }
  /// Names a program's last checkpoint for checkpoint_to_resume(), until its command has finished.
  void set_resume_point(const std::vector<std::string>& command, const std::string& checkpoint) const;
  void clear_resume_point() const;
  void end(const EndJob& end, protocol::JobStatus status);

 private:
  /// Writes failure.json if the job has failed, and otherwise removes the one that an earlier job left.
  void record_failure(const protocol::JobStatus& status) const;

  std::filesystem::path path_;
  ControlFiles files_{path_};
  FolderClaim claim_;
  std::optional<PublishedContact> contact_;
  std::map<int, std::ofstream> logs_;
  StepLog metrics_;
  StepLog evaluations_;
  bool training_began_ = false;
  bool gave_up_metrics_ = false;
};

/// The last checkpoint of a command that did not finish; empty if there is none, or another command saved it.
std::string checkpoint_to_resume(const std::filesystem::path& log_dir,
                                 const std::vector<std::string>& command);

/// The status of the last job in a folder that no coordinator holds; unset if it never had one.
std::optional<protocol::JobStatus> read_last_status(const std::filesystem::path& output_dir);

}  // namespace shardrun::launcher
