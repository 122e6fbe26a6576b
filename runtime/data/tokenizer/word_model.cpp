#include <optional>
#include <queue>

#include <nlohmann/json.hpp>

#include "runtime/data/tokenizer/stages.h"
#include "runtime/data/tokenizer/unigram.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using Json = nlohmann::json;
using Ids = std::vector<std::int32_t>;

std::string text_or(const Json& spec, const char* key, const std::string& otherwise) {
  return spec.contains(key) && !spec[key].is_null() ? spec[key].get<std::string>() : otherwise;
}

class Vocabulary {
 public:
  explicit Vocabulary(const Json& spec) : unknown_(text_or(spec, "unk_token", "")) {
    const auto& entries = spec.at("vocab").get_ref<const Json::object_t&>();
    ids_.reserve(entries.size());
    for (const auto& [token, id] : entries) ids_.emplace(token, id.get<std::int32_t>());
  }

  std::optional<std::int32_t> find(std::string_view token) const {
    const auto found = ids_.find(token);
    return found == ids_.end() ? std::nullopt : std::optional(found->second);
  }

  std::int32_t at(std::string_view token) const {
    if (const auto id = find(token)) return *id;
    throw InputError("the tokenizer uses {:?}, which is not in its vocabulary; do its files belong together?",
                     token);
  }

  bool has_unknown() const { return !unknown_.empty(); }
  std::int32_t unknown() const { return at(unknown_); }

 private:
  TextMap<std::int32_t> ids_;
  std::string unknown_;
};

/// Takes the longest known start of the word, again and again. If that fails, the whole word is unknown.
class WordPiece {
 public:
  explicit WordPiece(const Json& spec)
      : vocabulary_(spec),
        prefix_(text_or(spec, "continuing_subword_prefix", "##")),
        max_characters_(spec.value("max_input_chars_per_word", 100)) {}

  void operator()(std::string_view word, Ids& ids) const {
    const std::size_t before = ids.size();
    const auto characters = std::ranges::count_if(word, [](char c) { return (c & 0xc0) != 0x80; });
    if (characters <= max_characters_ && split(word, ids)) return;
    ids.resize(before);
    ids.push_back(vocabulary_.unknown());
  }

 private:
  bool split(std::string_view word, Ids& ids) const {
    for (std::string_view prefix; !word.empty(); prefix = prefix_) {
      const std::string rest = std::string(prefix).append(word);
      std::size_t end = word.size();
      std::optional<std::int32_t> id;
      while (end > 0 && !(id = vocabulary_.find(std::string_view(rest).substr(0, prefix.size() + end)))) {
        previous_character(word, end);
      }
      if (!id) return false;
      ids.push_back(*id);
      word.remove_prefix(end);
    }
    return true;
  }

  Vocabulary vocabulary_;
  std::string prefix_;
  std::int64_t max_characters_;
};

/// Starts from single characters, and merges the neighbours of the lowest rank until none are left.
class Bpe {
 public:
  explicit Bpe(const Json& spec)
      : vocabulary_(spec),
        prefix_(text_or(spec, "continuing_subword_prefix", "")),
        suffix_(text_or(spec, "end_of_word_suffix", "")),
        fuse_unknown_(spec.value("fuse_unk", false)),
        byte_fallback_(spec.value("byte_fallback", false)),
        whole_words_first_(spec.value("ignore_merges", false)) {
    const Json dropout = spec.value("dropout", Json());
    if (!dropout.is_null() && dropout != 0) refuse_stage("BPE option", "dropout");
    std::int32_t rank = 0;
    for (const Json& merge : spec.at("merges")) add_merge(merge, rank++);
  }

  void operator()(std::string_view word, Ids& ids) const {
    if (const auto id = whole_words_first_ ? vocabulary_.find(word) : std::nullopt) return ids.push_back(*id);
    for (const Symbol& symbol : merged(characters(word))) {
      if (symbol.id != kGone) ids.push_back(symbol.id);
    }
  }

 private:
  static constexpr std::int32_t kGone = -1;

  struct Merge {
    std::int32_t rank;
    std::int32_t id;
  };

  /// In a linked list, so that a long word takes n log n steps.
  struct Symbol {
    std::int32_t id;
    std::int64_t previous;
    std::int64_t next;
  };

  static std::uint64_t key(std::int32_t left, std::int32_t right) {
    return std::uint64_t{static_cast<std::uint32_t>(left)} << 32 | static_cast<std::uint32_t>(right);
  }

  /// Either "a b" or ["a", "b"].
  void add_merge(const Json& merge, std::int32_t rank) {
    std::string left = merge.is_string() ? merge : merge.at(0);
    const std::size_t space = left.find(' ');
    if (merge.is_string() && space == std::string::npos)
      throw InputError("the merge {:?} is not two tokens", left);
    const std::string right = merge.is_string() ? left.substr(space + 1) : merge.at(1).get<std::string>();
    if (merge.is_string()) left.resize(space);
    const std::int32_t id = vocabulary_.at(left + right.substr(std::min(prefix_.size(), right.size())));
    merges_[key(vocabulary_.at(left), vocabulary_.at(right))] = {rank, id};
  }

  std::vector<Symbol> characters(std::string_view word) const {
    std::vector<Symbol> symbols;
    const auto add = [&](std::int32_t id) {
      symbols.push_back({id, std::ssize(symbols) - 1, std::ssize(symbols) + 1});
    };
    const auto has_token = [&](char byte) { return vocabulary_.find(byte_token(byte)).has_value(); };
    bool after_unknown = false;
    for (std::size_t begin = 0, end = 0; begin < word.size(); begin = end) {
      next_character(word, end);
      std::string token = begin > 0 ? prefix_ : "";
      token.append(word.substr(begin, end - begin)).append(end == word.size() ? suffix_ : "");
      const std::optional<std::int32_t> id = vocabulary_.find(token);
      const bool in_bytes = !id && byte_fallback_ && std::ranges::all_of(token, has_token);
      if (id) {
        add(*id);
      } else if (in_bytes) {
        for (const char byte : token) add(vocabulary_.at(byte_token(byte)));
      } else if (vocabulary_.has_unknown() && !(fuse_unknown_ && after_unknown)) {
        add(vocabulary_.unknown());
      }
      after_unknown = !id && !in_bytes;
    }
    return symbols;
  }

  const Merge* merge_at(const std::vector<Symbol>& symbols, std::int64_t left) const {
    if (left < 0 || symbols[left].next == std::ssize(symbols)) return nullptr;
    const auto found = merges_.find(key(symbols[left].id, symbols[symbols[left].next].id));
    return found == merges_.end() ? nullptr : &found->second;
  }

  std::vector<Symbol> merged(std::vector<Symbol> symbols) const {
    using Candidate = std::pair<std::int32_t, std::int64_t>;
    std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;
    const auto consider = [&](std::int64_t left) {
      if (const Merge* merge = merge_at(symbols, left)) queue.emplace(merge->rank, left);
    };
    for (std::int64_t left = 0; left < std::ssize(symbols); ++left) consider(left);
    while (!queue.empty()) {
      const auto [rank, left] = queue.top();
      queue.pop();
      const Merge* merge = merge_at(symbols, left);
      if (merge == nullptr || merge->rank != rank) continue;
      Symbol& right = symbols[symbols[left].next];
      symbols[left].id = merge->id;
      symbols[left].next = right.next;
      if (right.next < std::ssize(symbols)) symbols[right.next].previous = left;
      right.id = kGone;
      consider(symbols[left].previous);
      consider(left);
    }
    return symbols;
  }

  Vocabulary vocabulary_;
  std::string prefix_;
  std::string suffix_;
  bool fuse_unknown_;
  bool byte_fallback_;
  bool whole_words_first_;
  std::unordered_map<std::uint64_t, Merge> merges_;
};

Unigram unigram(const Json& spec) {
  std::vector<Unigram::Piece> pieces;
  for (const Json& entry : spec.at("vocab").get_ref<const Json::array_t&>()) {
    pieces.push_back({entry.at(0), entry.at(1), static_cast<std::int32_t>(pieces.size())});
  }
  const Json unknown = spec.value("unk_id", Json());
  return {std::move(pieces), unknown.is_null() ? std::nullopt : std::optional(unknown.get<std::int32_t>()),
          spec.value("byte_fallback", false)};
}

/// Older files state no type.
std::string type_of(const Json& spec) {
  if (spec.contains("type")) return spec["type"];
  if (spec.contains("merges")) return "BPE";
  if (spec.at("vocab").is_array()) return "Unigram";
  return spec.contains("max_input_chars_per_word") ? "WordPiece" : "WordLevel";
}

}  // namespace

WordModel make_word_model(const Json& spec) {
  const std::string type = type_of(spec);
  if (type == "WordPiece") return WordPiece(spec);
  if (type == "BPE") return Bpe(spec);
  if (type == "Unigram") return unigram(spec);
  if (type != "WordLevel") refuse_stage("model", type);
  return [vocabulary = Vocabulary(spec)](std::string_view word, Ids& ids) {
    const std::optional<std::int32_t> id = vocabulary.find(word);
    ids.push_back(id ? *id : vocabulary.unknown());
  };
}

}  // namespace shardrun::data
