#include "runtime/data/dataset.h"

#include <algorithm>
#include <set>

#include <malloc.h>

#include "runtime/base/seeds.h"
#include "runtime/data/cache/folder.h"
#include "runtime/data/chat/templates.h"
#include "runtime/data/layout.h"
#include "runtime/data/limits.h"
#include "runtime/data/lists/generation.h"
#include "runtime/data/preparation.h"

namespace shardrun::data {
namespace {

/// If `dated`, rows of another date are kept apart.
std::shared_ptr<const RowFile> find_or_prepare(const Request& request, bool dated, const Progress& progress,
                                               const Notify& notify) {
  const auto key_now = [&] {
    std::optional<CacheKey> key = cache_key(request);
    if (key && dated) key->subject = derive_seed(key->subject, request.config.chat.date);
    return key;
  };
  const std::optional<CacheKey> key = key_now();
  const WriteRows write = [&](const File& file, const Progress& report) {
    prepare_rows(request, file, report, notify);
    ::malloc_trim(0);
    if (key_now() != key) {
      throw InputError(
          "the data or the tokenizer changed while it was being read; start again once it is written");
    }
  };
  for (const std::filesystem::path& folder : request.config.cache_folders) {
    try {
      if (key) return cached_rows(folder, *key, request.config.overwrite_cache, write, progress);
    } catch (const StorageError& error) {
      notify(fmt::format("the tokenised rows are not cached there: {}; set data_cache_dir", error.what()));
    }
  }
  try {
    return uncached_rows(write, progress);
  } catch (const StorageError& error) {
    throw InputError("no folder can hold the tokenised rows: {}; set data_cache_dir", error.what());
  }
}

}  // namespace

Data load(const config::DataConfig& config, std::optional<config::Task> task, const ModelFacts& model,
          const std::filesystem::path& tokenizer_folder, const Progress& progress, const Notify& notify) {
  std::set<std::string> said;
  const Notify notify_once = [&](const std::string& line) {
    if (said.insert(line).second) notify(line);
  };
  if (!task && !config.language_key.empty()) task = language_task_of(model, config.language_key);
  Request request{config, task, model, tokenizer_folder};
  std::string& date = request.config.chat.date;
  if (date.empty()) date = today();
  // Only the rows show whether they depend on the date, and the others stay valid from day to day.
  auto file = find_or_prepare(request, /*dated=*/false, progress, notify_once);
  if (const std::string& printed = file->summary().chat.date; !printed.empty() && printed != date)
    file = find_or_prepare(request, /*dated=*/true, progress, notify_once);
  const Summary& summary = file->summary();
  for (const std::string& line : summary.notes) notify_once(line);
  if (summary.task == config::Task::kMaskedLm && summary.format.token_labels &&
      config.mlm_probability != config::DataConfig().mlm_probability) {
    throw InputError(
        "mlm_probability is {}, but the rows bring their own labels, so none is masked; remove one of them",
        config.mlm_probability);
  }

  const std::int64_t pad_id = model.pad_token_id.value_or(0);
  const auto dataset = [&](const Part& part, bool labelled) -> std::unique_ptr<Dataset> {
    if (part.rows == 0) return nullptr;
    const Collation collation{.pad_id = pad_id >= 0 && pad_id < id_limit(model) ? pad_id : 0,
                              .min_length = model.fixed_length,
                              .mask_probability = config.mlm_probability,
                              .labelled = labelled};
    return std::make_unique<Dataset>(file, part, collation);
  };
  const config::Seq2SeqConfig& writing = config.seq2seq;
  const bool generates = summary.task == config::Task::kSeq2Seq &&
                         (summary.test.rows > 0 || writing.predict_with_generate ||
                          !writing.target_lang.empty() || !writing.forced_bos_token.empty());
  return {summary.task,
          dataset(summary.train, true),
          dataset(summary.validation, true),
          dataset(summary.test, false),
          summary.label_names,
          summary.vocab_size,
          summary.ready_rows,
          /*assumed_length=*/0,
          summary.chat,
          summary.test_ids,
          summary.test_has_targets,
          generates ? std::make_shared<GenerationPlan>(
                          plan_generation(writing, tokenizer_folder, summary.ready_rows))
                    : nullptr};
}

Data assume(const config::DataConfig& config, std::optional<config::Task> task, const ModelFacts& model) {
  using config::Task;
  if (!task && !config.language_key.empty()) task = language_task_of(model, config.language_key);
  const bool generates = std::ranges::count(model.tasks, Task::kCausalLm) > 0;
  Data data{
      .task = task.value_or(model.saved_task.value_or(generates ? Task::kCausalLm : Task::kClassification)),
      .vocab_size = model.vocab_size,
      .ready_rows = true};
  if (data.task == Task::kClassification || (is_list_task(data.task) && data.task != Task::kSeq2Seq)) {
    const std::int64_t classes = std::clamp<std::int64_t>(model.num_labels.value_or(0), 2, kMaxClasses);
    for (std::int64_t id = 0; id < classes; ++id) data.label_names.push_back(fmt::format("LABEL_{}", id));
  }
  const std::int64_t usual = is_language_task(data.task)   ? kUsualBlockLength
                             : data.task == Task::kSeq2Seq ? kUsualSourceLength
                                                           : kUsualSampleLength;
  const std::int64_t wanted = config.block_size.value_or(config.max_seq_length.value_or(usual));
  data.assumed_length = model.fixed_length > 0 ? model.fixed_length : std::min(wanted, length_limit(model));
  return data;
}

}  // namespace shardrun::data
