#include "proto/agent_convert.h"

#include "proto/names.h"
#include "proto/position_convert.h"

namespace shardrun::protocol {

v1::AgentMessage::Exited encode(const Exit& exit) {
  v1::AgentMessage::Exited out;
  out.set_code(exit.code);
  out.set_signal(exit.signal);
  out.set_out_of_memory(exit.out_of_memory);
  *out.mutable_position() = encode(exit.position);
  out.set_log_tail(printable(exit.log_tail));
  return out;
}

Exit decode(const v1::AgentMessage::Exited& message) {
  return {.code = message.code(),
          .signal = message.signal(),
          .out_of_memory = message.out_of_memory(),
          .position = decode(message.position()),
          .log_tail = message.log_tail()};
}

}  // namespace shardrun::protocol
