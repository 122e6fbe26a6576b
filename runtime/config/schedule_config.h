#pragma once

namespace shardrun::config {

struct ScheduleConfig {};

}  // namespace shardrun::config
