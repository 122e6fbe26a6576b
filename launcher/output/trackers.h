#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <list>
#include <string>
#include <vector>

#include "launcher/core/actions.h"

namespace shardrun::launcher {

/// Feeds a job's metrics to W&B and MLflow. Each client runs in a Python process of its own
/// (python/shardrun/trackers/report.py), which starts with the first thing to report. Nothing here throws,
/// and only finish() waits.
class Trackers {
 public:
  using Tell = std::function<void(const std::string& line)>;

  /// `say` hears where each tracker keeps the run, and at most one problem of each.
  Trackers(std::vector<std::string> names, std::filesystem::path output_dir, Tell say);
  ~Trackers();

  void observe(const Action& action);
  /// Passes on what is waiting in either direction. Call it now and then.
  void poll();
  /// After EndJob, gives the clients a while to send the rest. `pause` waits briefly, and returns true to
  /// give up at once.
  void finish(const std::function<bool()>& pause);

 private:
  class Client;

  void send(const char* event, const std::string& json);

  std::vector<std::string> names_;
  std::filesystem::path output_dir_;
  Tell say_;
  std::list<Client> clients_;
  std::chrono::seconds patience_{0};
};

}  // namespace shardrun::launcher
