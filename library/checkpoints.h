#pragma once

#include "library/adoption.h"

/// The checkpoints of `shardrun train`, for a model of the user's. Every rank makes these calls.
namespace shardrun::library {

/// Who wants a checkpoint: the program, the job's user, or the clock. An incomplete one was requested, but
/// lacks the program's state, so the job does not count it.
enum class SaveKind { kOwn, kRequested, kIncomplete, kByTheClock };

/// In a manifest's values, unless the program asked for the checkpoint.
inline constexpr const char* kAutomatic = "automatic";
/// There too: the number of the engine that may be recovered from it unasked.
inline constexpr const char* kRecoverable = "recoverable_engine";
/// There too, if SaveOptions::without_frozen left parameters out, and if Shards::schedule_start is not 0.
inline constexpr const char* kWithoutFrozen = "without_frozen";
inline constexpr const char* kScheduleStart = "schedule_start";

/// Returns the checkpoint's path once it is whole, or for the clock as soon as the writing has begun. It is
/// marked as recoverable only if every rank gives `recoverable_engine`.
std::filesystem::path save(const Adopted& model, const std::filesystem::path& folder,
                           const SaveOptions& options, SaveKind kind, std::optional<int> recoverable_engine,
                           std::int64_t global_batch);

std::optional<LoadedCheckpoint> load(const Adopted& model, const std::filesystem::path& path,
                                     const LoadOptions& options);

}  // namespace shardrun::library
