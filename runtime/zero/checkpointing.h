#pragma once

#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/reader.h"
#include "runtime/zero/engine.h"

namespace shardrun::zero {

/// Describes the engine's counters and tensors. The caller fills in the step, the batch and the run.
checkpoint::Manifest manifest_of(const Engine& engine);

/// Loads the masters, moments and counters of a checkpoint. A parameter that was frozen when it was saved
/// starts with a fresh optimizer. The frozen ones that it lacks come from `others`, if that is given. Every
/// rank calls it.
void restore(Engine& engine, const checkpoint::Reader& checkpoint, const Progress& progress = ignore_progress,
             const StateReader& others = {});

/// Loads only the counters. A parameter that the checkpoint lacks counts as never updated.
void restore_counters(Engine& engine, const checkpoint::Manifest& manifest);

}  // namespace shardrun::zero
