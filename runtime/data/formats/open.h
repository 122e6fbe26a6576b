#pragma once

#include <filesystem>
#include <memory>

#include "runtime/config/data_config.h"
#include "runtime/data/formats/records.h"

namespace shardrun::data {

/// Chooses the format by the file's name and start. Each line of plain text is a record with the column
/// "text". `file` must outlive the reader and its records.
std::unique_ptr<RecordReader> open_records(const std::filesystem::path& file, const ReadOptions& options);

/// The records of several files, one after another. `files` must outlive it and its records.
class RecordSource {
 public:
  RecordSource(const config::DataFiles& files, ReadOptions options);

  /// False at the end. Throws InputError, also when no file has a record.
  bool next(Record& record);

  /// Of the files as they are stored.
  std::int64_t bytes() const { return bytes_; }
  std::int64_t bytes_read() const { return bytes_passed_ + (reader_ ? reader_->bytes_read() : 0); }

 private:
  const config::DataFiles& files_;
  ReadOptions options_;
  std::size_t file_ = 0;
  std::unique_ptr<RecordReader> reader_;
  std::int64_t bytes_ = 0;
  std::int64_t bytes_passed_ = 0;
  bool any_record_ = false;
};

}  // namespace shardrun::data
