#pragma once

#include <string>

#include "launcher/run/flags.h"
#include "launcher/system/this_host.h"

/// What `import deepspeed` gives a program. The launcher only prepares the choice: each Python makes it as it
/// starts, in python/shardrun/startup/sitecustomize.py.
namespace shardrun::launcher {

inline constexpr const char* kEngineVariable = "SHARDRUN_ENGINE";

/// The value of --engine, or its default. Throws InputError.
std::string engine_of(const RunArguments& arguments);

/// Adds this node's copy of the facade to a process's `variables`, which are set on top of `own`. Throws
/// InputError if they ask for shardrun, and this node has no Python package.
void offer_facade(Environment& variables, const Environment& own);

}  // namespace shardrun::launcher
