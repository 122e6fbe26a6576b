#include "runtime/data/cache/row_file.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <random>
#include <utility>

#include <fcntl.h>
#include <nlohmann/json.hpp>
#include <unistd.h>
#include <xxhash.h>

#include "runtime/base/seeds.h"

namespace shardrun::data {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RowFormat, features, token_labels, label_lists, multi_hot)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RowIds, column, values, numbers)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Masking, mask_id, vocabulary, special_ids)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Part, offset, rows, max_length, fingerprint, bins)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ChatSummary, chat_template, eos_token, stop_ids, date)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Summary, task, format, masking, label_names, list_meanings,
                                   test_has_targets, test_ids, vocab_size, ready_rows, chat, notes, train,
                                   validation, test)

namespace {

constexpr std::int64_t kWordBytes = sizeof(Word);
constexpr std::int64_t kRowWords = sizeof(Row) / sizeof(Word);
constexpr std::int64_t kWordsPerRelease = 1 << 20;
constexpr std::size_t kBufferBytes = 1 << 20;

struct Footer {
  std::int64_t summary_offset = 0;
  std::uint64_t check = 0;
};

std::int64_t word_count(RowFormat format, const Row& row) {
  return format.words(row.length) + (format.label_lists ? row.label : 0);
}

std::span<const Word> words_of(const Mapping& mapping, RowFormat format, const Row& row) {
  return mapping.view<Word>(row.begin * kWordBytes, word_count(format, row));
}

std::uint64_t check_of(const Row& row, std::span<const Word> words) {
  return XXH3_64bits_withSeed(words.data(), words.size_bytes(), mix(row.begin) ^ row.label);
}

std::uint64_t check_of(std::int64_t offset, std::span<const std::uint8_t> summary) {
  return XXH3_64bits_withSeed(summary.data(), summary.size(), offset);
}

std::uint64_t token_value(Word word) {
  const auto token = std::bit_cast<Token>(word);
  return (std::uint64_t{token.id} << 8) | (std::uint64_t{token.type} << 1) | std::uint64_t{token.padding};
}

}  // namespace

std::shared_ptr<const RowFile> RowFile::map(File file) {
  const auto result = std::make_shared<RowFile>(std::move(file));
  const Mapping& mapping = result->mapping_;
  Footer footer;
  const std::int64_t end = mapping.size() - std::int64_t{sizeof footer};
  if (end < 0) return nullptr;
  std::memcpy(&footer, mapping.view<std::byte>(end, sizeof footer).data(), sizeof footer);
  if (footer.summary_offset < 0 || footer.summary_offset >= end) return nullptr;
  const auto summary = mapping.view<std::uint8_t>(footer.summary_offset, end - footer.summary_offset);
  if (check_of(footer.summary_offset, summary) != footer.check) return nullptr;
  nlohmann::json::from_cbor(summary).get_to(result->summary_);
  return result;
}

std::pair<std::int64_t, std::int64_t> RowFile::bin(const Part& part, std::int64_t index) const {
  const auto ends =
      mapping_.view<std::int64_t>(part.offset + part.rows * std::int64_t{sizeof(Row)}, part.bins);
  const std::int64_t first = index == 0 ? 0 : ends[index - 1];
  if (first < 0 || first >= ends[index] || ends[index] > part.rows) discard();
  return {first, ends[index]};
}

std::span<const Word> RowFile::words(const Row& row) const {
  const std::int64_t last_begin = mapping_.size() / kWordBytes - word_count(summary_.format, row);
  if (row.begin >= 0 && row.begin <= last_begin) {
    const std::span<const Word> words = words_of(mapping_, summary_.format, row);
    if (check_of(row, words) == row.check) return words;
  }
  discard();
}

void RowFile::discard() const {
  ::unlink(file_.path().c_str());
  throw Error("the tokenised rows in {} were damaged; the next start tokenises again", file_.path().string());
}

File create_unique(const std::filesystem::path& prefix) {
  std::random_device random;
  return {fmt::format("{}.{:08x}{:08x}", prefix.string(), random(), random()), O_RDWR | O_CREAT | O_EXCL,
          0600};
}

File create_unnamed(const std::filesystem::path& folder) {
  File file = create_unique(folder / "shardrun-rows");
  ::unlink(file.path().c_str());
  return file;
}

void Appender::append(std::span<const std::byte> bytes) {
  buffer_.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (buffer_.size() >= kBufferBytes) flush();
}

void Appender::flush() {
  file_.write_at(written_, std::as_bytes(std::span(buffer_)));
  written_ += std::ssize(buffer_);
  buffer_.clear();
}

void RowWriter::end_words(RowFormat format) {
  format_ = format;
  if (out_.size() % alignof(Row) != 0) out_.append_one(Word{0});
  out_.flush();
  words_.emplace(file_);
  part_ = {.offset = out_.size()};
}

void RowWriter::add_row(Row row) {
  const std::span<const Word> words = words_of(*words_, format_, row);
  row.check = check_of(row, words);
  out_.append_one(row);
  ++part_.rows;
  part_.max_length = std::max<std::int64_t>(part_.max_length, row.length);
  note_read(*words_, std::ssize(words));
}

void RowWriter::add_bin(std::span<const Row> rows) {
  std::int64_t length = 0;
  for (const Row& row : rows) {
    add_row(row);
    length += row.length;
  }
  part_.max_length = std::max(part_.max_length, length);
  bin_ends_.push_back(part_.rows);
}

Part RowWriter::end_part(bool row_labels, std::span<const std::int32_t> list_meanings) {
  part_.bins = std::ssize(bin_ends_);
  out_.append(std::as_bytes(std::span(bin_ends_)));
  out_.flush();
  words_->release();
  const Mapping mapping(file_);
  // Checkpoints store the fingerprint, so it must never change.
  std::uint64_t hash = mix(0);
  const auto add = [&hash](std::uint64_t value) { hash = mix(hash ^ value); };
  const auto for_each_row = [&](const auto& use) {
    for (const Row& row : mapping.view<Row>(part_.offset, part_.rows)) {
      use(row, words_of(mapping, format_, row));
      note_read(mapping, word_count(format_, row));
    }
  };
  std::int64_t end = 0;
  for_each_row([&](const Row& row, std::span<const Word>) { add(end += row.length); });
  for_each_row([&](const Row& row, std::span<const Word> words) {
    const bool vectors = format_.features > 0;
    for (const Word word : vectors ? words : words.first(row.length)) add(vectors ? word : token_value(word));
  });
  if (format_.token_labels) {
    for_each_row([&](const Row& row, std::span<const Word> words) {
      for (const Word word : words.last(row.length)) add(std::bit_cast<std::int32_t>(word));
    });
  }
  if (format_.label_lists) {
    for_each_row([&](const Row& row, std::span<const Word> words) {
      add(row.label);
      for (const Word word : words.last(row.label)) add(list_meanings.empty() ? word : list_meanings[word]);
    });
  }
  if (row_labels) for_each_row([&](const Row& row, std::span<const Word>) { add(row.label); });
  for (const std::int64_t bin_end : std::exchange(bin_ends_, {})) add(bin_end);
  part_.fingerprint = hash;
  return std::exchange(part_, {.offset = out_.size()});
}

void RowWriter::finish(const Summary& summary) {
  const std::vector<std::uint8_t> bytes = nlohmann::json::to_cbor(summary);
  const Footer footer{out_.size(), check_of(out_.size(), bytes)};
  out_.append(std::as_bytes(std::span(bytes)));
  out_.append_one(footer);
  out_.flush();
}

void RowWriter::note_read(const Mapping& mapping, std::int64_t words) {
  words_read_ += words + kRowWords;
  if (words_read_ - words_released_ < kWordsPerRelease) return;
  words_released_ = words_read_;
  mapping.release();
  progress_("indexing the rows", words_read_ * kWordBytes, 0);
}

}  // namespace shardrun::data
