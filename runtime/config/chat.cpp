// The keys of TRL's SFTConfig that TrainingArguments lacks.

#include <filesystem>

#include "runtime/base/error.h"
#include "runtime/config/parts.h"

namespace shardrun::config {

void add_chat_keys(KeyTable& t) {
  t.group("Chats and packing", Rerun::kSkips);
  t.honoured("max_length", kPositiveCount, "",
             "Cut rows to this many tokens, 1024 by default for a language model. None is the model's limit");
  t.honoured("assistant_only_loss", kBoolean, "false", "Learn only the assistant's turns of a chat");
  t.honoured("chat_template_path", {Shape::kModel}, "",
             "A Jinja file, or a model's folder or hub id, whose chat template replaces the model's");
  t.honoured("eos_token", kText, "", "The special token that ends a sequence, in place of the tokenizer's");
  t.honoured("dataset_text_field", kText, "", "The column of the text, in rows that are not chats");
  t.honoured("packing", kBoolean, "false",
             "Make a sample of as many whole rows as fit in max_length. They never attend to each other",
             &DataConfig::packing);
  t.honoured("router_aux_loss_coef", kNonNegative, "",
             "Add the load-balancing loss of a mixture of experts, with this weight. 0 leaves it out",
             &ModelConfig::router_aux_loss_coef, Rerun::kCompares);
  t.unsupported("packing_strategy", "bfd", "Rows are packed whole, by best-fit decreasing");
  t.unsupported("truncation_mode", "keep_start", "A row that is too long loses its end");
  t.unsupported("loss_type", "nll chunked_nll", "The loss is plain cross-entropy");
  t.unsupported("pad_token", "", "Padding is masked, and an export keeps the tokenizer's pad token");
  t.unsupported("dataset_kwargs", "", "Rows of input_ids are always used as they are");
  t.unsupported("model_init_kwargs", "", "Use dtype, model_revision and config_overrides");
  t.unsupported("activation_offloading", "false", "Use gradient_checkpointing");
  t.harmless("eval_packing", kBoolean, "Evaluation is not packed, and its loss is the same either way");
  t.harmless("padding_free", kBoolean, "Padding never changes the loss");
  t.harmless("pad_to_multiple_of", kAnything, "Padding never changes the loss");
  t.harmless("shuffle_dataset", kBoolean, "Samples come in the order that train_sampling_strategy gives");
}

void infer_task_from_chat_keys(Settings& settings) {
  for (const char* key : {"assistant_only_loss", "packing", "chat_template_path", "eos_token"}) {
    if (!settings.has(key) || settings.is(key, "false")) continue;
    settings.suggest("task", "causal_lm", key);
    if (settings.is("task", "causal_lm")) continue;
    throw InputError("{}, which is for causal_lm, but {} makes the task {}; remove one of them",
                     settings.quote(key), settings.find("task")->source, settings.text("task"));
  }
}

void read_chat_keys(Settings& settings, DataConfig& data) {
  ChatConfig& chat = data.chat;
  settings.read("assistant_only_loss", chat.assistant_only_loss);
  settings.read("chat_template_path", chat.template_path);
  settings.read("eos_token", chat.eos_token);
  settings.read("dataset_text_field", chat.text_field);
  // A file that exists has an absolute path by now.
  if (const std::filesystem::path path = chat.template_path;
      path.is_relative() && (path.extension() == ".jinja" || path.extension() == ".j2")) {
    settings.refuse("{}, but there is no such file", "chat_template_path");
  }
  if (const std::optional<std::int64_t> length = settings.optional_integer("max_length")) {
    for (const char* other : {"max_seq_length", "block_size"}) {
      if (settings.optional_integer(other).value_or(*length) != *length)
        settings.refuse("{}, but {}; both give the length of a row, so remove one", "max_length", other);
    }
    data.max_seq_length = length;
    chat.length_key = "max_length";
  }
  // A job that has a key of run_clm.py for its rows gets that script's rows, as far as they can be packed.
  const bool has_trl_key =
      settings.has("max_length") || settings.has("dataset_text_field") || settings.has("packing");
  chat.whole_texts = !data.line_by_line && (data.packing || (has_trl_key && !data.block_size));
}

}  // namespace shardrun::config
