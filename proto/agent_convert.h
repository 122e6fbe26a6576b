#pragma once

#include <shardrun/v1/agents.pb.h>

#include "proto/worker_types.h"

namespace shardrun::protocol {

v1::AgentMessage::Exited encode(const Exit& exit);
Exit decode(const v1::AgentMessage::Exited& message);

}  // namespace shardrun::protocol
