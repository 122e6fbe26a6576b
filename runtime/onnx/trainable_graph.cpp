#include "runtime/onnx/trainable_graph.h"

#include <algorithm>
#include <utility>

#include <fmt/ranges.h>

#include "runtime/base/error.h"
#include "runtime/base/text.h"
#include "runtime/checkpoint/checksum.h"
#include "runtime/onnx/file/reader.h"
#include "runtime/onnx/file/writer.h"
#include "runtime/onnx/prepare/clues.h"
#include "runtime/onnx/prepare/head.h"
#include "runtime/onnx/prepare/weights.h"

namespace shardrun::onnx {
namespace {

using config::Task;

bool is_language_task(Task task) { return task == Task::kCausalLm || task == Task::kMaskedLm; }

/// ONNX has no padding_idx, but a row of exact zeros for the padding's id can only have come from one.
void keep_padding_row(Tensor& embedding, std::int64_t row) {
  if (!embedding.weight || row < 0 || row >= embedding.shape[0] || Sample(embedding).is_uniform()) return;
  std::vector<float> values(embedding.shape[1]);
  embedding.read_floats(row * embedding.shape[1], values);
  if (std::ranges::count(values, 0.0F) == std::ssize(values)) embedding.weight->padding_row = row;
}

}  // namespace

TrainableGraph::TrainableGraph(std::filesystem::path file, const std::filesystem::path& config_file)
    : file_(std::move(file)), config_(read_graph_config(config_file)) {
  try {
    document_ = read_document(file_);
    separate_merged_weights(document_.graph);
    prepare();
    read_ending();
    checkpoint::Checksum checksum;
    checksum.add(skeleton());
    for (const auto& [name, weight] : compiled_.weights)
      checksum.add(std::as_bytes(std::span(Sample(*weight).values())));
    fingerprint_ = checksum.text();
  } catch (const Error& error) {
    refuse(error.what());
  }
}

void TrainableGraph::refuse(const std::string& reason) const {
  throw InputError("cannot use the graph {}: {}", file_.string(), reason);
}

void TrainableGraph::prepare() {
  for (const auto& [name, tensor] : flat_.stored) tensor->weight.reset();
  flat_ = flatten(document_, {main_output(document_.graph).name});
  compiled_ = {.signature = signature_of(document_.graph, flat_)};
  link_weights(flat_, find_weights(flat_, document_.graph.declared), config_.tie_word_embeddings);
  for (const auto& [name, tensor] : flat_.stored) {
    if (tensor->weight && tensor->weight->primary) compiled_.weights[tensor->weight->parameter] = tensor;
  }
  if (compiled_.weights.empty()) throw InputError("it has no weights; export it with its parameters");

  facts_ = facts_of(compiled_.signature, flat_);
  if (config_.pad_token_id) facts_.pad_token_id = config_.pad_token_id;
  if (facts_.vocab_size > 0 && facts_.pad_token_id >= facts_.vocab_size) facts_.pad_token_id.reset();
  hidden_size_ = facts_.features;
  if (const TensorPtr words =
          embedding_for(compiled_.signature.find(Feed::kIds), flat_, Wiring(flat_.nodes))) {
    keep_padding_row(*words, facts_.pad_token_id.value_or(0));
    hidden_size_ = words->shape[1];
  }
  compiled_.program = compile(flat_);
  try_out();
}

void TrainableGraph::try_out() {
  const Signature& signature = compiled_.signature;
  // Sizes that an export is unlikely to have been traced with, so that one which kept its own fails here.
  const std::int64_t rows = signature.fixed_rows > 0 ? signature.fixed_rows : 3;
  const std::int64_t longest = facts_.max_positions > 0 ? facts_.max_positions : 256;
  std::int64_t length =
      signature.fixed_length > 0 ? signature.fixed_length : std::min<std::int64_t>(longest, 11);
  Shape& shape = compiled_.output_shape;
  try {
    shape = try_graph(compiled_, rows, length);
  } catch (const InputError& error) {
    // A wide convolution needs longer rows.
    try {
      shape = try_graph(compiled_, rows, length = signature.fixed_length > 0 ? length : longest);
    } catch (const InputError&) {
      throw InputError("{}", error.what());
    }
  }
  if (shape.empty() || shape.size() > 3 || shape[0] != rows || shape.back() == 0 ||
      (shape.size() == 3 && shape[1] != length)) {
    throw InputError(
        "its output {:?} has the shape {} for a batch of {} x {}; it must be [batch, classes], or [batch, "
        "length, width] for logits or hidden states by token",
        main_output(document_.graph).name, shape, rows, length);
  }
  if (shape.size() == 1) shape[0] = 1;
}

void TrainableGraph::read_ending() {
  const std::string& name = main_output(document_.graph).name;
  const std::int64_t width = compiled_.output_shape.back();
  const bool says_logits = mentions(name, "logit");
  const bool says_states =
      !says_logits && (mentions(name, "hidden") || mentions(name, "embed") || mentions(name, "pool"));
  if (compiled_.output_shape.size() < 3) {
    ending_ = says_states ? Ending::kRowStates : Ending::kClasses;
  } else {
    // An output layer may be padded beyond the embedding.
    const bool fits = says_logits ? width >= facts_.vocab_size : width == facts_.vocab_size;
    ending_ = fits && !says_states && facts_.features == 0 ? Ending::kVocabulary : Ending::kTokenStates;
  }
}

models::Description TrainableGraph::description(std::optional<Task> task) const {
  data::ModelFacts facts = facts_;
  const std::int64_t width = compiled_.output_shape.back();
  facts.tasks = {Task::kClassification, Task::kRegression};
  if (ending_ == Ending::kVocabulary) {
    facts.saved_task = config_.language_task ? config_.language_task : task;
    if (!facts.saved_task) {
      refuse(
          "it predicts tokens, and does not say whether it sees later ones; set task to causal_lm or "
          "masked_lm");
    }
    if (!is_language_task(*facts.saved_task) || (task && task != facts.saved_task)) {
      refuse(fmt::format(
          "it ends in logits over its vocabulary, so its task is {}. For another, export the model "
          "without its output layer",
          !config_.language_task                     ? "causal_lm or masked_lm"
          : config_.language_task == Task::kCausalLm ? "causal_lm"
                                                     : "masked_lm"));
    }
    facts.tasks = {*facts.saved_task};
    if (facts.vocab_size == 0) facts.vocab_size = width;
  } else if (task && is_language_task(*task)) {
    refuse(fmt::format(
        "its output {:?} has {} numbers, not one for each of its {} tokens at each position, so its "
        "task is classification or regression",
        main_output(document_.graph).name, width, facts.vocab_size));
  } else if (ending_ == Ending::kClasses) {
    facts.saved_task = width == 1 ? Task::kRegression : Task::kClassification;
    facts.num_labels = width;
    if (std::ssize(config_.label2id) == width) facts.label2id = config_.label2id;
  }
  return {"an ONNX graph", config_.text, hidden_size_, std::move(facts)};
}

models::Description TrainableGraph::fit(Task task, const std::vector<std::string>& label_names,
                                        const config::ModelConfig& model, std::uint64_t seed, bool trains) {
  models::Description result = description(task);
  result.config_json =
      config_.for_task(task, task == Task::kClassification ? label_names : std::vector<std::string>());
  if (ending_ == Ending::kVocabulary) return result;
  const Signature signature = compiled_.signature;
  if (signature.find(Feed::kMask) == nullptr && signature.find(Feed::kLengths) == nullptr &&
      signature.fixed_length != 1) {
    notes_.emplace_back("The graph takes no attention_mask, so a row's result may depend on its padding");
  }

  const std::int64_t outputs = task == Task::kRegression ? 1 : std::ssize(label_names);
  Features features{main_output(document_.graph).name, compiled_.output_shape.back(),
                    ending_ == Ending::kTokenStates};
  if (ending_ == Ending::kClasses) {
    if (features.width == outputs) return result;
    if (!model.ignore_mismatched_sizes || compiled_.output_shape.size() != 2) {
      refuse(fmt::format(
          "its output {:?} has {} numbers for a row, and the data needs {}. Correct the labels, or set "
          "ignore_mismatched_sizes to train a new head",
          features.name, features.width, outputs));
    }
    if (const std::optional<Features> before = remove_last_layer(document_.graph, features.name))
      features = *before;
  }
  if (!trains)
    refuse(
        "it has no head for this task, and the job does not train one, so its results would be random; set "
        "do_train");
  const config::Pooling pooling = model.pooling.value_or(config::Pooling::kMean);
  add_head(document_.graph, signature, features, {outputs, pooling, seed, facts_.pad_token_id.value_or(0)});
  const char* pooled = pooling == config::Pooling::kMean ? "the mean of " : "the first token of ";
  notes_.push_back(
      fmt::format("New head, starting from scratch: a linear layer on {}{:?}, as the output {:?}",
                  features.per_token ? pooled : "", features.name, main_output(document_.graph).name));
  try {
    prepare();
  } catch (const Error& error) {
    refuse(error.what());
  }
  return result;
}

StateReader TrainableGraph::initial_weights(const Notify& notify) const {
  std::vector<std::string> constants;
  for (const std::string& name : flat_.initializers) {
    const Tensor& tensor = *flat_.stored.at(name);
    if (!tensor.weight && float_type(tensor.type) && tensor.numel() > 1) constants.push_back(name);
  }
  if (!constants.empty()) notify("Taken for constants, and not trained: " + some_of(constants, 6));
  std::ranges::for_each(notes_, notify);
  return [weights = compiled_.weights](const StateRange& range, std::span<float> out) {
    weights.at(range.parameter)->read_floats(range.begin, out);
  };
}

std::string TrainableGraph::skeleton() const { return write_skeleton(document_); }

}  // namespace shardrun::onnx
