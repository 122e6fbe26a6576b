// The keys of run_summarization.py, run_translation.py and run_ner.py, and the rules that join them.

#include "runtime/config/parts.h"

namespace shardrun::config {
namespace {

/// Each of `keys` that has another value than its default makes this the task.
void choose_task_by(Settings& settings, const std::string& task, std::string_view keys) {
  for (const std::string& key : split(keys)) {
    if (!settings.has(key) || settings.is(key, key_table().find(key)->fallback)) continue;
    if (!settings.has("task")) settings.suggest("task", task, key);
    if (settings.is("task", task)) continue;
    throw InputError("{}, which is for {}, but {} makes the task {}; remove one of them", settings.quote(key),
                     task, settings.find("task")->source, settings.text("task"));
  }
}

}  // namespace

void add_task_keys(KeyTable& t) {
  constexpr Type kLength{Shape::kInteger, 3, kMaxCount};
  t.group("Sequence to sequence", Rerun::kSkips);
  t.honoured("summary_column", kText, "", "The column of the target. text_column is that of the source");
  t.honoured("source_prefix", kText, "", "Text that goes before each source", &Seq2SeqConfig::source_prefix);
  t.honoured("source_lang", kText, "", "The language of the sources, such as en or en_XX",
             &Seq2SeqConfig::source_lang);
  t.honoured("target_lang", kText, "", "The language of the targets", &Seq2SeqConfig::target_lang);
  t.honoured("lang", kText, "", "Sets both source_lang and target_lang");
  t.honoured("max_source_length", kLength, "1024", "Cut sources to this many tokens");
  t.honoured("max_target_length", kLength, "128", "Cut targets to this many tokens",
             &Seq2SeqConfig::max_target_length);
  t.honoured("val_max_target_length", kLength, "", "Takes the place of max_target_length outside train_file",
             &Seq2SeqConfig::val_max_target_length);
  t.honoured("predict_with_generate", kBoolean, "false",
             "Generate text in each evaluation, for ROUGE and BLEU", &Seq2SeqConfig::predict_with_generate);
  t.honoured("generation_max_length", kLength, "",
             "The most tokens to generate. The default is val_max_target_length",
             &Seq2SeqConfig::generation_max_length);
  t.honoured("num_beams", kPositiveCount, "1", "The beams of the search when text is generated",
             &Seq2SeqConfig::num_beams);
  t.honoured("generation_num_beams", kPositiveCount, "", "The same, unless num_beams is set");
  t.honoured("forced_bos_token", kText, "",
             "The first token to generate. For mBART-50 and NLLB, the default is target_lang",
             &Seq2SeqConfig::forced_bos_token);
  t.unsupported("ignore_pad_token_for_loss", "true", "Padding is never in the loss");
  t.unsupported("resize_position_embeddings", "false", "Texts are cut to the positions that the model has");
  t.unsupported("sortish_sampler", "false", "Rows come in the order that train_sampling_strategy gives");
  t.unsupported("generation_config", "", "Put the settings in the model's generation_config.json");

  t.group("Token classification", Rerun::kSkips);
  t.honoured("label_all_tokens", kBoolean, "false",
             "Give a word's tag to all its tokens, not only to the first", &DataConfig::label_all_tokens);
  t.honoured("return_entity_level_metrics", kBoolean, "false", "Also score each type of entity",
             &DataConfig::entity_level_metrics);
}

bool names_tags(const Settings& settings) {
  return settings.is("task_name", "ner") || settings.is("task_name", "pos") ||
         settings.is("task_name", "chunk");
}

void translate_task_keys(Settings& settings) {
  if (names_tags(settings)) {
    choose_task_by(settings, "token_classification", "task_name");
    // ner_tags is the first of the usual columns anyway.
    if (const std::string kind = settings.text("task_name"); kind != "ner")
      settings.suggest("label_column_name", kind + "_tags", "task_name");
  }
  choose_task_by(
      settings, "seq2seq",
      "summary_column source_prefix source_lang target_lang lang max_source_length max_target_length "
      "val_max_target_length predict_with_generate generation_max_length num_beams "
      "generation_num_beams forced_bos_token");
  choose_task_by(settings, "token_classification", "label_all_tokens return_entity_level_metrics");
  for (const auto& [key, meaning] :
       {std::pair("summary_column", "label_column_name"), std::pair("max_source_length", "max_seq_length"),
        std::pair("lang", "source_lang"), std::pair("lang", "target_lang")}) {
    if (settings.has(key)) settings.imply(meaning, settings.text(key), key);
  }
  if (settings.has("generation_num_beams") && !settings.has("num_beams"))
    settings.suggest("num_beams", settings.text("generation_num_beams"), "generation_num_beams");
}

}  // namespace shardrun::config
