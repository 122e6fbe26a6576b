#include "runtime/models/remote_code.h"

#include <string>

#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/base/input_limits.h"

namespace shardrun::models {
namespace {

const char* auto_class_of(config::Task task) {
  if (task == config::Task::kCausalLm) return "AutoModelForCausalLM";
  if (task == config::Task::kSeq2Seq) return "AutoModelForSeq2SeqLM";
  if (task == config::Task::kTokenClassification) return "AutoModelForTokenClassification";
  return task == config::Task::kMaskedLm ? "AutoModelForMaskedLM" : "AutoModelForSequenceClassification";
}

}  // namespace

std::string remote_class(const std::filesystem::path& file, config::Task task) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(file, ignored)) return "";
  const auto fields = nlohmann::json::parse(read_json_file(file), nullptr, /*allow_exceptions=*/false);
  if (!fields.contains("auto_map")) return "";
  // Old tokenizers have just the list of their classes there.
  const nlohmann::json classes = fields["auto_map"].is_array()
                                     ? nlohmann::json{{"AutoTokenizer", fields["auto_map"]}}
                                     : fields["auto_map"];
  for (const char* name : {auto_class_of(task), "AutoConfig", "AutoTokenizer"}) {
    if (classes.contains(name)) return classes[name].dump(-1, ' ', /*ensure_ascii=*/true).substr(0, 100);
  }
  return "";
}

void check_remote_code(const std::filesystem::path& file, config::Task task, bool trusted,
                       const Notify& notify) {
  const std::string own = remote_class(file, task);
  if (own.empty()) return;
  if (trusted) {
    throw InputError(
        "trust_remote_code is true, and the auto_map of {} names {}, but `shardrun train` runs no "
        "tokenizer's "
        "own code. Set tokenizer_name to a tokenizer that needs none, or remove the key",
        file.string(), own);
  }
  notify(fmt::format("{} in the auto_map of {} is not run, as in transformers without trust_remote_code", own,
                     file.filename().string()));
}

void drop_remote_code(nlohmann::json& fields) {
  for (const char* key : {"auto_map", "custom_pipelines"}) fields.erase(key);
}

}  // namespace shardrun::models
