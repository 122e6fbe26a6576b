#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "runtime/checkpoint/safetensors.h"
#include "runtime/config/job.h"

/// A folder with a LoRA adapter in PEFT's format, as a job's model. Everything here throws InputError.
namespace shardrun::worker {

/// What PEFT puts before the name of each tensor that it saves.
inline constexpr const char* kPeftPrefix = "base_model.model.";

/// `model` with the adapter's base in the adapter's place.
config::ModelConfig base_of_adapter(config::ModelConfig model, const std::filesystem::path& folder);

class StoredAdapter {
 public:
  explicit StoredAdapter(const std::filesystem::path& folder);

  /// The settings with which the job goes on. It may change the dropout, and repeat the others.
  config::LoraConfig settings_for(const config::Job& job) const;

  const checkpoint::TensorFile& file() const { return *file_; }
  /// The names in the file, by the names of the model's parameters.
  const std::map<std::string, std::string>& names() const { return names_; }

 private:
  std::shared_ptr<const checkpoint::TensorFile> file_;
  std::map<std::string, std::string> names_;
  config::LoraConfig lora_;
};

}  // namespace shardrun::worker
