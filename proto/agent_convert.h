#pragma once

#include <shardrun/v1/agents.pb.h>

#include "proto/agent_types.h"
#include "proto/worker_types.h"

namespace shardrun::protocol {

v1::AgentMessage::Join encode(const Application& application);
Application decode(const v1::AgentMessage::Join& message);

v1::AgentMessage::Exited encode(const Exit& exit);
Exit decode(const v1::AgentMessage::Exited& message);

v1::AgentOrder::Spawn::Place encode(const Place& place);
Place decode(const v1::AgentOrder::Spawn::Place& message);

v1::AgentOrder::Check encode(const std::vector<Peer>& peers, const Sights& sights);
std::pair<std::vector<Peer>, Sights> decode(const v1::AgentOrder::Check& message);

v1::AgentMessage::Checked encode(const std::vector<Finding>& findings);
std::vector<Finding> decode(const v1::AgentMessage::Checked& message);

}  // namespace shardrun::protocol
