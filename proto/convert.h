#pragma once

#include <optional>

#include <shardrun/v1/control.pb.h>

#include "proto/worker_types.h"

/// Between the plain types and the generated ones.
namespace shardrun::protocol {

v1::WorkerOrder::Assignment encode(const Assignment& assignment);
Assignment decode(const v1::WorkerOrder::Assignment& message);

v1::WorkerMessage encode(const Report& report);
/// Unset for a message that is no report, or one from a newer version.
std::optional<Report> decode(const v1::WorkerMessage& message);

}  // namespace shardrun::protocol
