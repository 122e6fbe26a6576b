#include <algorithm>
#include <array>
#include <numeric>
#include <set>
#include <string_view>

#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/data/lists/generation.h"
#include "runtime/data/tokenizer/files.h"
#include "runtime/data/tokenizer/vocabulary_files.h"
#include "runtime/onnx/trainable_graph.h"
#include "worker/train/workload.h"

namespace shardrun::worker {
namespace {

using nlohmann::json;
using SpecialIds = data::ExportedTokenizer::Ids;

/// What config.json held before there was a generation_config.json, which hides it.
constexpr std::array kGenerationKeys{"bos_token_id",
                                     "eos_token_id",
                                     "pad_token_id",
                                     "decoder_start_token_id",
                                     "max_length",
                                     "max_new_tokens",
                                     "min_length",
                                     "min_new_tokens",
                                     "max_time",
                                     "stop_strings",
                                     "do_sample",
                                     "early_stopping",
                                     "num_beams",
                                     "num_beam_groups",
                                     "diversity_penalty",
                                     "penalty_alpha",
                                     "use_cache",
                                     "temperature",
                                     "top_k",
                                     "top_p",
                                     "min_p",
                                     "typical_p",
                                     "epsilon_cutoff",
                                     "eta_cutoff",
                                     "repetition_penalty",
                                     "length_penalty",
                                     "no_repeat_ngram_size",
                                     "bad_words_ids",
                                     "num_return_sequences",
                                     "output_scores",
                                     "return_dict_in_generate",
                                     "forced_bos_token_id",
                                     "forced_eos_token_id",
                                     "remove_invalid_values",
                                     "renormalize_logits",
                                     "exponential_decay_length_penalty",
                                     "suppress_tokens",
                                     "begin_suppress_tokens"};

/// In transformers, their classifiers find a row's last token by pad_token_id, not by the mask.
bool is_decoder(const Workload& workload) {
  if (workload.hosted) return workload.hosted->is_decoder();
  const std::string& model_type = workload.description.model_type;
  return model_type == "gpt2" || model_type == "llama" || model_type == "mistral" || model_type == "qwen2" ||
         model_type == "qwen3";
}

/// RoBERTa counts positions from it, and a graph may have it built in. So may any encoder of transformers.
bool computes_with_pad_id(const Workload& workload) {
  if (workload.hosted) return !is_decoder(workload) && workload.description.facts.pad_token_id;
  return workload.graph || workload.description.model_type.ends_with("roberta");
}

/// The ids in which a row ends, padding aside.
std::set<std::int64_t> last_tokens(const data::Data& data) {
  constexpr std::int64_t kBatchRows = 256;
  std::set<std::int64_t> ids;
  for (const data::Dataset* dataset : {data.train.get(), data.validation.get(), data.test.get()}) {
    for (std::int64_t first = 0; dataset != nullptr && first < dataset->size(); first += kBatchRows) {
      std::vector<std::int64_t> rows(std::min(kBatchRows, dataset->size() - first));
      std::iota(rows.begin(), rows.end(), first);
      const data::Batch batch = dataset->batch(rows, 0);
      for (std::int64_t row = 0; row < batch.rows; ++row) {
        std::int64_t cell = ((row + 1) * batch.length) - 1;
        while (cell > row * batch.length && !batch.attention_mask.empty() && batch.attention_mask[cell] == 0)
          --cell;
        ids.insert(batch.input_ids[cell]);
      }
    }
  }
  return ids;
}

bool reads_last_token(const Workload& workload) {
  return is_decoder(workload) && workload.data.task != config::Task::kCausalLm;
}

bool is_overridden(const Workload& workload, std::string_view key) {
  return std::ranges::count(workload.description.overridden, key) > 0;
}

data::TokenizerUse tokenizer_use(const Workload& workload) {
  const models::Description& model = workload.description;
  data::TokenizerUse use{
      .config_json = model.config_json,
      .vocab_size = model.facts.vocab_size,
      .ready_rows = workload.data.ready_rows,
      .drop_token_types = is_decoder(workload),
      .pad_on_the_right = workload.data.task != config::Task::kCausalLm &&
                          !(workload.hosted && workload.hosted->reads_last_column()),
      .words = workload.data.task == config::Task::kTokenClassification && !workload.data.ready_rows,
      .language = workload.job.data.seq2seq.source_lang,
      .target_language = workload.job.data.seq2seq.target_lang,
      .usual_pad = model.facts.pad_token_id,
      .chat_template = workload.data.chat.chat_template,
      .eos_token = workload.data.chat.eos_token};
  if (!reads_last_token(workload)) return use;
  const std::optional<std::int64_t> trained = model.facts.pad_token_id;
  if (is_overridden(workload, "pad_token_id")) {
    use.may_pad = [trained](std::int64_t id) { return id == trained; };
    return use;
  }
  // Training read the last token that is not its own pad token, so another must lead to the same one.
  use.may_pad = [&data = workload.data, trained, ends = std::set<std::int64_t>()](std::int64_t id) mutable {
    if (id == trained) return true;
    if (ends.empty()) ends = last_tokens(data);
    return !ends.contains(id) && !(trained && ends.contains(*trained));
  };
  return use;
}

json or_null(std::optional<std::int64_t> id) { return id ? json(*id) : json(); }

/// As the Trainer's align_special_tokens, except where that would change what the model computes, or
/// undo config_overrides.
void align_config(const Workload& workload, const SpecialIds& ids, json& config) {
  const bool generates = workload.data.task == config::Task::kCausalLm;
  const auto align = [&](const char* key, std::optional<std::int64_t> id) {
    if ((id || generates) && !is_overridden(workload, key)) config[key] = or_null(id);
  };
  align("bos_token_id", ids.bos);
  align("eos_token_id", ids.eos);
  if (!computes_with_pad_id(workload)) align("pad_token_id", ids.pad);
}

json stored_generation_config(const Workload& workload, const json& config, const Notify& notify) {
  const std::filesystem::path folder =
      workload.graph ? folder_with({kGenerationFile}, workload.graph->file()) : workload.weights_folder;
  try {
    if (std::filesystem::exists(folder / kGenerationFile)) return data::read_object(folder / kGenerationFile);
  } catch (const InputError& error) {
    notify(fmt::format("the export takes its generation settings from config.json, since {}", error.what()));
  }
  json settings = json::object();
  for (const char* key : kGenerationKeys) {
    if (!config.value(key, json()).is_null()) settings[key] = config[key];
  }
  return settings;
}

/// Generation stops at the tokenizer's end token and at the end of a chat's turn, and still at those that it
/// stopped at before, or else at those of config_overrides.
void align_generation_config(const Workload& workload, const json& config,
                             const std::optional<SpecialIds>& ids, json& settings) {
  const auto set = [&](const char* key, const json& id) {
    settings.erase(key);
    if (!id.is_null()) settings[key] = id;
  };
  if (ids) {
    set("bos_token_id", or_null(ids->bos));
    set("pad_token_id", or_null(ids->pad));
  }
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (is_overridden(workload, key)) set(key, config.value(key, json()));
  }
  const json given = settings.value("eos_token_id", json());
  json stops = given.is_array() ? given : given.is_null() ? json::array() : json::array({given});
  const std::size_t given_stops = stops.size();
  const auto lacks = [&](std::int64_t id) {
    return std::find(stops.begin(), stops.end(), id) == stops.end();
  };
  if (ids && ids->eos && lacks(*ids->eos)) stops.insert(stops.begin(), *ids->eos);
  for (const std::int64_t id : workload.data.chat.stop_ids) {
    if (lacks(id)) stops.push_back(id);
  }
  if (stops.size() > given_stops) settings["eos_token_id"] = std::move(stops);
}

}  // namespace

checkpoint::Attachments attachments_of(const Workload& workload, const Notify& notify) {
  const data::ExportedTokenizer tokenizer =
      data::export_tokenizer(workload.tokenizer_folder, tokenizer_use(workload));
  checkpoint::Attachments files(tokenizer.files.begin(), tokenizer.files.end());
  json config = json::parse(workload.description.config_json);
  if (workload.data.task == config::Task::kCausalLm) {
    json generation = stored_generation_config(workload, config, notify);
    align_generation_config(workload, config, tokenizer.ids, generation);
    if (!generation.empty()) files[kGenerationFile] = generation.dump(2) + "\n";
  }
  if (workload.data.task == config::Task::kSeq2Seq) {
    json generation = stored_generation_config(workload, config, notify);
    if (const auto& plan = workload.data.generation) {
      if (plan->start_id) generation["decoder_start_token_id"] = *plan->start_id;
      if (plan->forced_first_id) generation["forced_bos_token_id"] = *plan->forced_first_id;
    }
    // Without a first token, the file would hide the one that the model's class assumes.
    if (std::filesystem::exists(workload.weights_folder / kGenerationFile) ||
        generation.contains("decoder_start_token_id")) {
      files[kGenerationFile] = generation.dump(2) + "\n";
    }
  }
  if (workload.hosted) files.insert(workload.hosted->files().begin(), workload.hosted->files().end());
  if (tokenizer.ids) align_config(workload, *tokenizer.ids, config);
  files[checkpoint::kConfigFile] = config.dump(2) + "\n";
  return files;
}

}  // namespace shardrun::worker
