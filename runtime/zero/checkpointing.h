#pragma once

#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/reader.h"
#include "runtime/zero/engine.h"

namespace shardrun::zero {

/// Describes the engine's counters and tensors. The caller fills in the step, the batch and the run.
checkpoint::Manifest manifest_of(const Engine& engine);

/// Loads the masters, moments and counters of a checkpoint that has all the engine's parameters. One that
/// was frozen when it was saved starts with a fresh optimizer. Every rank calls it.
void restore(Engine& engine, const checkpoint::Reader& checkpoint,
             const Progress& progress = ignore_progress);

/// Loads only the counters. A parameter that the checkpoint lacks counts as never updated.
void restore_counters(Engine& engine, const checkpoint::Manifest& manifest);

}  // namespace shardrun::zero
