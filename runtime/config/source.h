#pragma once

#include "runtime/config/resolve.h"
#include "runtime/config/settings.h"

namespace shardrun::config {

/// The settings that read_job packed, with its notes.
Settings unpack(const JobSource& source);

/// A source with nothing but a DeepSpeed configuration: a path or JSON text. Throws InputError.
JobSource read_deepspeed(const std::string& configuration);

}  // namespace shardrun::config
