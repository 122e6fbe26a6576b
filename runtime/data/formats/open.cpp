#include "runtime/data/formats/open.h"

#include <dlfcn.h>

#include "runtime/base/program.h"
#include "runtime/base/text.h"
#include "runtime/data/formats/readers.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

namespace fs = std::filesystem;

class LineReader final : public RecordReader {
 public:
  LineReader(TextStream text, bool keep_linebreaks)
      : text_(std::move(text)), keep_linebreaks_(keep_linebreaks) {}

  bool next(Record& record) override {
    if (!text_.has_text()) return false;
    std::size_t end = text_.rest().find('\n');
    while (end == std::string_view::npos && text_.read_more_of_row()) end = text_.rest().find('\n');
    end = std::min(end, text_.rest().size());
    record.place = text_.place();
    record.columns.assign(1, "text");
    record.cells.assign(1, {.kind = Cell::Kind::kScalar});
    record.cells[0].text = text_.rest().substr(0, end + (keep_linebreaks_ ? 1 : 0));
    text_.advance(end + 1);
    return true;
  }

  std::int64_t bytes_read() const override { return text_.bytes_read(); }

 private:
  TextStream text_;
  bool keep_linebreaks_;
};

bool is_parquet(const fs::path& path) {
  const File file = open_input(path);
  if (!fs::is_regular_file(path)) return false;
  const std::string mark = file.first_bytes(5);
  return mark == "PAR1\x15" ||
         (mark.starts_with("PAR") && lower_case(path.extension().string()) == ".parquet");
}

/// Arrow brings dozens of libraries, which would slow the start of every worker.
std::unique_ptr<RecordReader> read_parquet(const fs::path& file) {
  const fs::path module = program_path().parent_path() / SHARDRUN_PARQUET_MODULE;
  void* library = ::dlopen(module.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? ::dlsym(library, "shardrun_read_parquet") : nullptr;
  if (entry == nullptr) {
    throw InputError("{} is a Parquet file, but this installation cannot load its reader: {}", file.string(),
                     ::dlerror());
  }
  return std::unique_ptr<RecordReader>(reinterpret_cast<decltype(&shardrun_read_parquet)>(entry)(file));
}

bool starts_as_json(std::string_view text) {
  text = trim_start(text);
  if (text.starts_with('[')) text = trim_start(text.substr(1));
  return text.starts_with('{') && trim_start(text.substr(1)).starts_with('"');
}

}  // namespace

std::unique_ptr<RecordReader> open_records(const fs::path& file, const ReadOptions& options) {
  if (is_parquet(file)) return read_parquet(file);
  TextStream text(file, {.notify = options.notify});
  fs::path name = lower_case(file.filename().string());
  if (name.extension() == ".gz" || name.extension() == ".gzip") name = name.stem();
  const fs::path extension = name.extension();
  if (extension == ".parquet") throw InputError("{} does not start as a Parquet file does", file.string());

  // Text comes under many names (wiki.train.raw, input), so the rest is told by how it starts.
  const bool table = extension == ".csv" || extension == ".tsv" || extension == ".tab";
  const bool json = extension == ".json" || extension == ".jsonl" || extension == ".ndjson";
  if (json || (!table && extension != ".txt" && starts_as_json(text.rest()))) {
    return read_json_records(std::move(text), options);
  }
  const TableStart start = find_table_start(text.rest(), extension == ".csv" ? ',' : '\t', options);
  const bool needs_table = options.needs_labels || !options.named_columns.empty();
  // Prose may well have a line such as "question, text", but hardly as its first.
  if (table || (start.certain && (needs_table || (options.may_have_labels && start.title.empty())))) {
    return read_delimited(std::move(text), start, options);
  }
  if (const auto delimiter = options.may_have_labels ? delimiter_of_labels(text.rest()) : std::nullopt) {
    throw InputError(
        "each line of {} is a text and one of a few values, with {:?} between them. If those are labels, "
        "give it a header that names the columns text and label. To learn the lines as they are, set task to "
        "causal_lm or masked_lm",
        file.string(), *delimiter);
  }
  return std::make_unique<LineReader>(std::move(text), options.keep_linebreaks);
}

RecordSource::RecordSource(const config::DataFiles& files, ReadOptions options)
    : files_(files), options_(std::move(options)) {
  for (const std::filesystem::path& file : files.paths) {
    std::error_code failure;
    const auto size = static_cast<std::int64_t>(std::filesystem::file_size(file, failure));
    if (!failure) bytes_ += size;
  }
}

bool RecordSource::next(Record& record) {
  while (file_ < files_.paths.size()) {
    const bool fresh = !reader_;
    if (fresh) reader_ = open_records(files_.paths[file_], options_);
    if (reader_->next(record)) {
      if (options_.earlier_columns.empty()) options_.earlier_columns = record.columns;
      if (options_.features) record.features = options_.features;
      any_record_ = true;
      return true;
    }
    if (fresh && files_.paths.size() > 1) options_.notify(files_.paths[file_].string() + " has no rows");
    bytes_passed_ = bytes_read();
    reader_.reset();
    ++file_;
  }
  if (any_record_) return false;
  throw InputError("{} {} no rows", files_.string(), files_.paths.size() > 1 ? "have" : "has");
}

}  // namespace shardrun::data
