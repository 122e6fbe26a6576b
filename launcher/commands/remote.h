#pragma once

#include <string>

#include "launcher/api/logs.h"

/// The commands that act on a job from outside. `target` is its output folder or host:port.
namespace shardrun::launcher {

struct StatusOptions {
  bool json = false;
  bool watch = false;
};

void show_status(const std::string& target, const StatusOptions& options);

/// With `wait`, blocks until the checkpoint is whole.
void save_job(const std::string& target, bool wait);

/// With `wait`, blocks until the job has ended and freed its folder.
void stop_job(const std::string& target, bool wait);

void show_logs(const std::string& target, const LogsOptions& options);

}  // namespace shardrun::launcher
