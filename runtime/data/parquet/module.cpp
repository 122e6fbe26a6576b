#include <algorithm>

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <arrow/type_traits.h>
#include <arrow/util/key_value_metadata.h>
#include <parquet/arrow/reader.h>
#include <parquet/file_reader.h>

#include "runtime/base/input_limits.h"
#include "runtime/data/formats/readers.h"
#include "runtime/data/limits.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using Kind = Cell::Kind;
using Type = arrow::Type;

constexpr std::int64_t kBatchBytes = 1 << 20;
constexpr std::int64_t kMaxBatchRows = 256;

template <typename Array>
const Array& as(const arrow::Array& array) {
  return static_cast<const Array&>(array);
}

/// Calls `use` with the number at `row`. False if the array is not of numbers.
template <typename Use>
bool with_number(const arrow::Array& array, std::int64_t row, const Use& use) {
  const auto is = [&]<typename Number>(const Number* /*tag*/) {
    if (array.type_id() != arrow::CTypeTraits<Number>::ArrowType::type_id) return false;
    use(array.data()->GetValues<Number>(1)[row]);
    return true;
  };
  const auto is_any = [&]<typename... Numbers>(Numbers... tags) { return (is(&tags) || ...); };
  return is_any(std::int64_t{}, std::int32_t{}, float{}, double{}, std::int16_t{}, std::int8_t{},
                std::uint64_t{}, std::uint32_t{}, std::uint16_t{}, std::uint8_t{});
}

std::optional<std::string_view> bytes_at(const arrow::Array& array, std::int64_t row) {
  const Type::type type = array.type_id();
  if (arrow::is_binary_like(type)) return as<arrow::BinaryArray>(array).GetView(row);
  if (arrow::is_large_binary_like(type)) return as<arrow::LargeBinaryArray>(array).GetView(row);
  if (arrow::is_binary_view_like(type)) return as<arrow::BinaryViewArray>(array).GetView(row);
  return std::nullopt;
}

/// Null if the array is not of lists.
std::shared_ptr<arrow::Array> list_at(const arrow::Array& array, std::int64_t row) {
  switch (array.type_id()) {
    case Type::LIST:
      return as<arrow::ListArray>(array).value_slice(row);
    case Type::LARGE_LIST:
      return as<arrow::LargeListArray>(array).value_slice(row);
    case Type::FIXED_SIZE_LIST:
      return as<arrow::FixedSizeListArray>(array).value_slice(row);
    default:
      return nullptr;
  }
}

void append_numbers(const arrow::Array& list, bool inner, Cell& cell) {
  for (std::int64_t i = 0; i < list.length() && cell.kind == Kind::kNumbers; ++i) {
    const auto add = [&](auto number) { cell.numbers.push_back(static_cast<double>(number)); };
    if (cell.numbers.size() >= kMaxRowNumbers) {
      cell.spoil_list(fmt::format("more than {} numbers, the limit", kMaxRowNumbers));
    } else if (list.IsNull(i)) {
      cell.spoil_list("null");
    } else if (const auto vector = inner ? nullptr : list_at(list, i)) {
      const std::size_t start = cell.numbers.size();
      append_numbers(*vector, true, cell);
      cell.end_vector(start);
    } else if (list.type_id() == Type::BOOL) {
      add(as<arrow::BooleanArray>(list).Value(i));
    } else if (!with_number(list, i, add)) {
      cell.spoil_list("items of type " + excerpt(list.type()->ToString()));
    }
  }
}

/// As the JSON reader spells it, so that 2.0 is a quantity there and here.
template <typename Number>
std::string spelled(Number number) {
  const std::string text = fmt::format("{}", +number);
  const bool looks_whole = text.find_first_not_of("-0123456789") == std::string::npos;
  return std::is_floating_point_v<Number> && looks_whole ? text + ".0" : text;
}

Cell cell_at(const arrow::Array& array, std::int64_t row) {
  if (array.IsNull(row)) return {};
  Cell cell{.kind = Kind::kScalar};
  if (const std::optional<std::string_view> bytes = bytes_at(array, row)) {
    if (bytes->size() > kMaxRowBytes) {
      return {.kind = Kind::kOther, .text = fmt::format("longer than {} MiB, the limit", kMaxRowBytes >> 20)};
    }
    if (find_invalid_utf8(*bytes) != std::string_view::npos) {
      return {.kind = Kind::kOther, .text = "bytes that are not UTF-8"};
    }
    cell.text = *bytes;
    cell.is_string = true;
  } else if (array.type_id() == Type::DICTIONARY) {
    const auto& coded = as<arrow::DictionaryArray>(array);
    return cell_at(*coded.dictionary(), coded.GetValueIndex(row));
  } else if (array.type_id() == Type::EXTENSION) {
    return cell_at(*as<arrow::ExtensionArray>(array).storage(), row);
  } else if (const auto list = list_at(array, row)) {
    cell.kind = Kind::kNumbers;
    append_numbers(*list, false, cell);
  } else if (arrow::is_nested(array.type_id())) {
    return {.kind = Kind::kOther, .text = "of type " + array.type()->name()};
  } else if (!with_number(array, row, [&](auto number) { cell.text = spelled(number); })) {
    const auto scalar = array.GetScalar(row);
    if (!scalar.ok()) return {.kind = Kind::kOther, .text = "of type " + array.type()->name()};
    cell.text = (*scalar)->ToString();
  }
  return cell;
}

void append_quoted(std::string_view text, std::string& json) {
  json += '"';
  for (const char c : text) {
    if (c == '"' || c == '\\') json += '\\';
    if (static_cast<unsigned char>(c) < ' ') {
      json += fmt::format("\\u{:04x}", static_cast<int>(c));
    } else {
      json += c;
    }
  }
  json += '"';
}

/// False if JSON cannot hold the value, or if it is past the limits of a row.
bool append_json(const arrow::Array& array, std::int64_t row, int depth, std::string& json) {
  if (depth > kMaxNesting || json.size() > kMaxRowBytes) return false;
  const Type::type type = array.type_id();
  const auto append_items = [&](std::string_view brackets, std::int64_t count, const auto& append_item) {
    json += brackets[0];
    for (std::int64_t i = 0; i < count; ++i) {
      if (i > 0) json += ',';
      if (!append_item(i)) return false;
    }
    json += brackets[1];
    return true;
  };
  if (array.IsNull(row)) {
    json += "null";
  } else if (type == Type::EXTENSION) {
    const auto& extended = as<arrow::ExtensionArray>(array);
    const auto text = bytes_at(*extended.storage(), row);
    if (!text || extended.extension_type()->extension_name() != "arrow.json")
      return append_json(*extended.storage(), row, depth, json);
    json += *text;
  } else if (type == Type::STRUCT) {
    return append_items("{}", array.num_fields(), [&](int i) {
      append_quoted(array.type()->field(i)->name(), json);
      json += ':';
      return append_json(*as<arrow::StructArray>(array).field(i), row, depth + 1, json);
    });
  } else if (const auto list = list_at(array, row)) {
    return append_items("[]", list->length(),
                        [&](std::int64_t i) { return append_json(*list, i, depth + 1, json); });
  } else if (const Cell cell = cell_at(array, row); cell.kind != Kind::kScalar) {
    return false;
  } else if (type == Type::BOOL || arrow::is_numeric(type)) {
    json += cell.text.ends_with("nan") || cell.text.ends_with("inf") ? "null" : cell.text;
  } else {
    append_quoted(cell.text, json);
  }
  return true;
}

Cell column_at(const arrow::Array& array, std::int64_t row) {
  Cell cell = cell_at(array, row);
  if (cell.kind == Kind::kOther && !append_json(array, row, 0, cell.json)) cell.json.clear();
  return cell;
}

/// Holds one small batch at a time, however large the file's row groups are.
class ParquetReader final : public RecordReader {
 public:
  explicit ParquetReader(const std::filesystem::path& file)
      : place_{.file = &file, .unit = "row"}, file_bytes_(std::filesystem::file_size(file)) {
    parquet::ReaderProperties pages(arrow::system_memory_pool());
    pages.enable_buffered_stream();
    pages.set_page_checksum_verification(true);
    parquet::arrow::FileReaderBuilder builder;
    check(builder.OpenFile(file.string(), false, pages));
    const auto metadata = builder.raw_reader()->metadata();
    if (metadata->num_columns() > static_cast<int>(kMaxColumns)) {
      throw InputError("{} has more than {} columns, the limit", file.string(), kMaxColumns);
    }
    rows_ = metadata->num_rows();
    if (const auto& keys = metadata->key_value_metadata(); keys && keys->Contains("huggingface")) {
      features_ = std::make_shared<const std::string>(keys->value(keys->FindKey("huggingface")));
    }
    parquet::ArrowReaderProperties batches(false);
    batches.set_pre_buffer(false);
    batches.set_batch_size(batch_rows(*metadata));
    check(builder.memory_pool(arrow::system_memory_pool())->properties(batches)->Build(&reader_));
    auto stream = reader_->GetRecordBatchReader();
    check(stream.status());
    batches_ = std::move(stream).ValueUnsafe();
    columns_ = batches_->schema()->field_names();
  }

  bool next(Record& record) override {
    while (!batch_ || row_ == batch_->num_rows()) {
      row_ = 0;
      check(batches_->ReadNext(&batch_));
      if (!batch_ && place_.line != rows_) fail(fmt::format("it should have {} rows", rows_));
      if (!batch_) return false;
      check(batch_->Validate());
    }
    ++place_.line;
    record = {.place = place_, .columns = columns_, .features = features_};
    for (const auto& column : batch_->columns()) record.cells.push_back(column_at(*column, row_));
    ++row_;
    return true;
  }

  std::int64_t bytes_read() const override {
    return static_cast<std::int64_t>(static_cast<double>(file_bytes_) * place_.line /
                                     std::max({rows_, place_.line, std::int64_t{1}}));
  }

 private:
  static std::int64_t batch_rows(const parquet::FileMetaData& metadata) {
    std::int64_t row_bytes = 1;
    for (int i = 0; i < metadata.num_row_groups(); ++i) {
      const auto group = metadata.RowGroup(i);
      row_bytes =
          std::max(row_bytes, group->total_byte_size() / std::max<std::int64_t>(group->num_rows(), 1));
    }
    return std::clamp<std::int64_t>(kBatchBytes / row_bytes, 1, kMaxBatchRows);
  }

  [[noreturn]] void fail(std::string_view cause) const {
    throw InputError("{} cannot be read as Parquet{}: {}", place_.file->string(),
                     place_.line > 0 ? fmt::format(" after row {}", place_.line) : "", excerpt(cause, 300));
  }

  void check(const arrow::Status& status) const {
    if (!status.ok()) fail(status.message());
  }

  Place place_;
  std::int64_t file_bytes_;
  std::int64_t rows_ = 0;
  std::unique_ptr<parquet::arrow::FileReader> reader_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
  std::vector<std::string> columns_;
  std::shared_ptr<const std::string> features_;
  std::shared_ptr<arrow::RecordBatch> batch_;
  std::int64_t row_ = 0;
};

}  // namespace
}  // namespace shardrun::data

shardrun::data::RecordReader* shardrun_read_parquet(const std::filesystem::path& file) {
  try {
    return new shardrun::data::ParquetReader(file);
  } catch (const parquet::ParquetException& error) {
    throw shardrun::InputError("{} cannot be read as Parquet: {}", file.string(), error.what());
  }
}
