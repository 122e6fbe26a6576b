#include "tests/fuzz/targets.h"

#include <algorithm>
#include <fstream>
#include <stdexcept>

#include <nlohmann/json.hpp>

#include "launcher/sites/host_list.h"
#include "launcher/sites/hostfile.h"
#include "runtime/checkpoint/checksum.h"
#include "runtime/checkpoint/reader.h"
#include "runtime/checkpoint/safetensors.h"
#include "runtime/config/resolve.h"
#include "runtime/config/syntax.h"
#include "runtime/data/formats/open.h"
#include "runtime/data/formats/readers.h"
#include "runtime/data/tokenizer/tokenizer.h"
#include "runtime/data/unicode.h"
#include "runtime/onnx/file/reader.h"
#include "runtime/onnx/file/writer.h"
#include "tests/support/temp_folder.h"

namespace shardrun::fuzz {
namespace {

namespace fs = std::filesystem;

void require(bool holds, const char* property) {
  if (!holds) throw std::logic_error(property);
}

/// Alone in its folder.
fs::path as_file(const std::string& name, std::string_view bytes) {
  static const test::TempFolder folder;
  fs::path path = folder.path() / name / name;
  fs::create_directory(path.parent_path());
  fs::remove(path);
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

void records(const std::string& name, std::string_view bytes) {
  const fs::path file = as_file(name, bytes);
  const auto reader = data::open_records(file, {.usual_columns = {"text", "label"}, .may_have_labels = true});
  std::int64_t line = 1;
  for (data::Record record; reader->next(record); line = record.place.line) {
    require(record.place.line >= line, "lines count upwards");
    require(record.cells.size() == record.columns.size(), "each column has a cell");
    record.find("text");
    for (const data::Cell& cell : record.cells) {
      require(data::find_invalid_utf8(cell.text + cell.shown()) == std::string::npos, "text is UTF-8");
      require(cell.width == 0 || cell.numbers.size() % cell.width == 0, "vectors are whole");
      cell.as_integers();
      data::parse_cell(cell.text);
    }
  }
}

void encode_with(const fs::path& folder) {
  constexpr std::string_view kText =
      " The  caf\u00e9 [SEP]<s>12\u4e2d\u6587 e\u0301\uff21\r\n\U0001f30a it's";
  constexpr std::int64_t kMaxLength = 40;
  data::Tokenizer tokenizer(folder);
  std::vector<data::Token> tokens;
  tokenizer.encode(kText, std::nullopt, std::nullopt, tokens);
  tokenizer.encode("ab", kText, kMaxLength, tokens);
  for (const data::Token token : tokens) require(token.id < tokenizer.size(), "ids are in the vocabulary");
}

void tokenizer(const std::string& name, std::string_view bytes) {
  encode_with(as_file(name, bytes).parent_path());
}

void settings(std::string_view bytes) {
  const auto rewritten = [](const std::string& text) {
    return config::parse_json(text, "job").dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  };
  const std::string once = rewritten(config::read_settings_file(as_file("job.json", bytes)));
  require(nlohmann::json::parse(rewritten(once)) == nlohmann::json::parse(once),
          "plain JSON keeps its meaning");
}

/// `key` takes the file; a job's other keys are flags.
void job_with(const std::string& key, const std::string& name, std::string_view bytes) {
  const fs::path file = as_file(name, bytes);
  const config::JobSource source =
      config::read_job({key, file, "--model_name_or_path", "gpt2", "--train_file", file});
  config::resolve_launch(source);
  const config::BatchConfig batch =
      config::resolve(source, {.world_size = 2, .hidden_size = 64, .total_steps = 100}).batch;
  require(batch.micro > 0 && batch.global > 0, "a batch has rows");
}

/// Up to a null character the vocabulary, and then the merges.
void vocabulary(std::string_view bytes) {
  const std::size_t split = std::min(bytes.find('\0'), bytes.size());
  const fs::path folder = as_file("vocab.json", bytes.substr(0, split)).parent_path();
  std::ofstream(folder / "merges.txt", std::ios::binary) << bytes.substr(std::min(split + 1, bytes.size()));
  encode_with(folder);
}

/// All but the first line, which gets the right checksum.
void manifest(std::string_view bytes) {
  using namespace checkpoint;
  const auto read = [](std::string_view text) {
    const fs::path folder = as_file(kManifestFile, text).parent_path();
    return to_text(Reader(folder).manifest());
  };
  std::string once;
  try {
    once = read(fmt::format("{{\"checksum\": \"{}\",\n{}", checksum_of(bytes), bytes));
  } catch (const Error& error) {
    // Damage is no InputError, since an earlier checkpoint may do.
    throw InputError("{}", error.what());
  }
  try {
    require(read(once) == once, "a manifest is written as it was read");
  } catch (const Error&) {
    require(false, "a manifest that was written can be read");
  }
}

void graph(std::string_view bytes) {
  const onnx::Document document = onnx::read_document(as_file("model.onnx", bytes));
  const std::string once = onnx::write_skeleton(document);
  require(onnx::lay_out(document, "").bytes == std::ssize(once), "a graph without weights is its skeleton");
  require(onnx::write_skeleton(onnx::read_skeleton(once)) == once, "a graph is written as it was read");
}

template <typename Reader>
void tensors(std::string_view bytes) {
  const Reader reader(as_file("weights", bytes));
  for (const auto& [name, tensor] : reader.tensors()) {
    std::vector<float> values(std::min<std::int64_t>(tensor.numel, 100));
    reader.read(name, 0, values);
    reader.read(name, tensor.numel - std::ssize(values), values);
  }
}

void host_list(std::string_view bytes) {
  const std::size_t count = !bytes.empty() && bytes[0] >= '0' && bytes[0] <= '9'
                                ? launcher::expand_counts(bytes, "counts").size()
                                : launcher::expand_host_list(bytes, "hosts").size();
  require(count <= launcher::kMaxHosts, "the hosts are within the limit");
}

/// The first line is a filter.
void hostfile(std::string_view bytes) {
  const std::string filter(bytes.substr(0, bytes.find('\n')));
  const auto hosts = launcher::read_hostfile(as_file("hostfile", bytes.substr(filter.size())));
  for (const launcher::Host& host : launcher::select_hosts(hosts, {.exclude = filter})) {
    require(!host.slots.empty() && !host.name.starts_with('-'), "a host has slots, and is no option to ssh");
  }
}

}  // namespace

const std::map<std::string, Target>& targets() {
  static const std::map<std::string, Target> all{
      {"csv", std::bind_front(records, "a.csv")},
      {"tsv", std::bind_front(records, "a.tsv")},
      {"jsonl", std::bind_front(records, "a.jsonl")},
      {"text", std::bind_front(records, "a")},
      {"tokenizer", std::bind_front(tokenizer, "tokenizer.json")},
      {"sentencepiece", std::bind_front(tokenizer, "tokenizer.model")},
      {"word_list", std::bind_front(tokenizer, "vocab.txt")},
      {"merges", vocabulary},
      {"settings", settings},
      {"deepspeed", std::bind_front(job_with, "--deepspeed", "deepspeed.json")},
      {"accelerate", std::bind_front(job_with, "--accelerate_config", "accelerate.yaml")},
      {"manifest", manifest},
      {"onnx", graph},
      {"safetensors", tensors<checkpoint::SafetensorsReader>},
      {"torch", tensors<checkpoint::TorchReader>},
      {"host_list", host_list},
      {"hostfile", hostfile}};
  return all;
}

}  // namespace shardrun::fuzz
