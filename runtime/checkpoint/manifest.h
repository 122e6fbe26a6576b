#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/base/state.h"

namespace shardrun::checkpoint {

inline constexpr int kFormatVersion = 1;
inline constexpr const char* kManifestFile = "manifest.json";
inline constexpr const char* kConfigFile = "config.json";
/// The attachment with each rank's random state, in a checkpoint of a user's program.
inline constexpr const char* kRankStatesFile = "rank_states.cbor";
/// In a manifest's `run`: the name that a run keeps as it is continued.
inline constexpr const char* kRunId = "run_id";

/// A checkpoint that is whole, but in a format after this program's. It is refused, never skipped.
class NewerFormatError : public InputError {
 public:
  using InputError::InputError;
};

/// The small files that travel with the weights, by name: config.json and the tokenizer's. A name may begin
/// with one folder.
using Attachments = std::map<std::string, std::string>;

struct FileRecord {
  std::string name;
  std::int64_t bytes = 0;
  std::string checksum;
  /// What a shard holds; none for an attachment.
  std::vector<StateRange> ranges;
};

struct TensorRecord {
  ParameterShape parameter;
  /// The master first. A frozen parameter or a buffer has no other.
  std::vector<std::string> slots;
  std::int64_t updates = 0;
};

struct LossScaleRecord {
  double scale = 1;
  int credit = 0;
  std::int64_t clean_steps = 0;
};

/// All of a checkpoint but its arrays; docs/checkpoints.md describes the file.
struct Manifest {
  /// Steps finished, skipped ones included.
  std::int64_t step = 0;
  /// Kept only until a later checkpoint is whole, and not counted towards the number to keep.
  bool temporary = false;
  /// It has lost the optimizer's state, so it can be exported but not continued.
  bool moments_dropped = false;
  std::int64_t global_batch = 0;
  std::int64_t applied_steps = 0;
  std::int64_t skipped_steps = 0;
  std::int64_t skipped_in_a_row = 0;
  /// Unset outside fp16.
  std::optional<LossScaleRecord> loss_scale;
  /// The trainer's own: what identifies the run, and its running figures.
  std::map<std::string, std::string> run;
  std::map<std::string, double> values;
  std::vector<TensorRecord> tensors;
  std::vector<FileRecord> files;
};

std::string shard_name(int rank, int world_size);
/// The name of a rank's second shard, which holds the optimizer's state so that it can be dropped.
std::string moments_name(int rank, int world_size);
/// True for the names of both shard_name() and moments_name().
bool is_shard_name(const std::string& name);
bool is_moments_name(const std::string& name);
/// The name of a range's tensor within its shard.
std::string tensor_name(const StateRange& range);

/// Throws unless the files hold each element of each tensor's slots exactly once, and nothing else.
void check_coverage(const Manifest& manifest);

/// The content of manifest.json.
std::string to_text(const Manifest& manifest);
/// Checks the manifest's own checksum, its version and its coverage. Throws NewerFormatError, or an
/// Error that says what is damaged.
Manifest read_manifest(const std::filesystem::path& checkpoint);

/// How a rank describes its shards to rank 0.
std::string to_text(const std::vector<FileRecord>& files);
std::vector<FileRecord> parse_file_records(std::string_view text);

}  // namespace shardrun::checkpoint
