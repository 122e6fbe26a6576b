#include <algorithm>
#include <optional>
#include <queue>
#include <span>
#include <tuple>
#include <unordered_map>

#include <nlohmann/json.hpp>

#include "runtime/data/tokenizer/marian.h"
#include "runtime/data/tokenizer/stages.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using Json = nlohmann::json;
using Ids = std::vector<std::int32_t>;

std::string text_or(const Json& spec, const char* key, const std::string& otherwise) {
  return spec.contains(key) && !spec[key].is_null() ? spec[key].get<std::string>() : otherwise;
}

/// What stands for a byte of a character that the vocabulary lacks.
std::string byte_token(char byte) { return fmt::format("<0x{:02X}>", static_cast<unsigned char>(byte)); }

/// Lets a map of strings be searched with a string_view.
struct TextHash {
  using is_transparent = void;
  std::size_t operator()(std::string_view text) const { return std::hash<std::string_view>()(text); }
};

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
  std::unordered_map<std::string, std::int32_t, TextHash, std::equal_to<>> ids_;
  std::string unknown_;
};

/// Takes the longest known start of the word, again and again. If that fails, the whole word is unknown.
WordModel word_piece(const Json& spec) {
  return [vocabulary = Vocabulary(spec), continuation = text_or(spec, "continuing_subword_prefix", "##"),
          max_characters = spec.value("max_input_chars_per_word", 100)](std::string_view word, Ids& ids) {
    const auto characters = std::ranges::count_if(word, [](char c) { return (c & 0xc0) != 0x80; });
    if (characters > max_characters) return ids.push_back(vocabulary.unknown());
    const std::size_t before = ids.size();
    for (std::string_view prefix; !word.empty(); prefix = continuation) {
      const std::string rest = std::string(prefix).append(word);
      std::size_t end = word.size();
      std::optional<std::int32_t> id;
      while (end > 0 && !(id = vocabulary.find(std::string_view(rest).substr(0, prefix.size() + end)))) {
        previous_character(word, end);
      }
      if (!id) {
        ids.resize(before);
        return ids.push_back(vocabulary.unknown());
      }
      ids.push_back(*id);
      word.remove_prefix(end);
    }
  };
}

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

/// Splits a word into the pieces whose scores have the highest sum.
class Unigram {
 public:
  explicit Unigram(const Json& spec) {
    for (const Json& entry : spec.at("vocab").get_ref<const Json::array_t&>()) {
      pieces_.push_back({entry.at(0), entry.at(1), static_cast<std::int32_t>(pieces_.size())});
    }
    if (const Json id = spec.value("unk_id", Json()); !id.is_null()) unknown_id_ = id.get<std::int32_t>();
    byte_fallback_ = spec.value("byte_fallback", false);
    if (pieces_.empty() || unknown_id_.value_or(0) < 0 || unknown_id_.value_or(0) >= std::ssize(pieces_)) {
      throw InputError("its unk_id, {}, is not among its {} pieces", unknown_id_.value_or(0), pieces_.size());
    }
    unknown_score_ = std::ranges::min_element(pieces_, {}, &Piece::score)->score - kUnknownPenalty;
    // Of two pieces with one text, the later counts.
    std::ranges::sort(pieces_, [](const Piece& a, const Piece& b) {
      return std::tie(a.text, b.id) < std::tie(b.text, a.id);
    });
    pieces_.erase(std::ranges::unique(pieces_, {}, &Piece::text).begin(), pieces_.end());
  }

  void operator()(std::string_view word, Ids& ids) const {
    const std::vector<Step> steps = best_steps(word);
    std::vector<std::int64_t> ends;
    for (std::int64_t end = std::ssize(word); end > 0; end = steps[end].begin) ends.push_back(end);
    const auto unknown = [&](std::int64_t end) { return steps[end].id == unknown_id_.value_or(-1); };
    for (std::int64_t begin = 0; !ends.empty();) {
      const std::int64_t end = ends.back();
      ends.pop_back();
      if (!unknown(end)) {
        ids.push_back(steps[end].id);
      } else if (ends.empty() || !unknown(ends.back())) {
        append_unknown(word.substr(begin, end - begin), ids);
      } else {
        continue;  // A run of unknown characters is one token.
      }
      begin = end;
    }
  }

 private:
  /// An unknown character scores this much below the worst piece.
  static constexpr double kUnknownPenalty = 10;

  struct Piece {
    std::string text;
    double score = 0;
    std::int32_t id = 0;
  };

  /// The last piece of the best split that ends at some byte.
  struct Step {
    /// -1 until a split is found.
    std::int64_t begin = -1;
    std::int32_t id = 0;
    double total = 0;
  };

  std::vector<Step> best_steps(std::string_view word) const {
    std::vector<Step> steps(word.size() + 1);
    for (std::size_t begin = 0, next = 0; begin < word.size(); begin = next) {
      const auto offer = [&](std::size_t end, std::int32_t id, double score) {
        const double total = score + steps[begin].total;
        if (steps[end].begin < 0 || total > steps[end].total) {
          steps[end] = {static_cast<std::int64_t>(begin), id, total};
        }
      };
      next_character(word, next);
      bool character_known = false;
      std::span<const Piece> matches = pieces_;
      for (std::size_t at = 0; begin + at < word.size() && !matches.empty(); ++at) {
        const auto byte_at = [at](const Piece& piece) {
          return at < piece.text.size() ? static_cast<unsigned char>(piece.text[at]) : -1;
        };
        matches =
            std::ranges::equal_range(matches, static_cast<unsigned char>(word[begin + at]) + 0, {}, byte_at);
        if (matches.empty() || matches[0].text.size() != at + 1) continue;
        offer(begin + at + 1, matches[0].id, matches[0].score);
        character_known = character_known || begin + at + 1 == next;
      }
      if (!character_known) offer(next, unknown_id_.value_or(-1), unknown_score_);
    }
    return steps;
  }

  void append_unknown(std::string_view text, Ids& ids) const {
    if (!unknown_id_) throw InputError("the tokenizer has no piece for {:?}, and no unk_id", excerpt(text));
    if (const auto id = find(text)) return ids.push_back(*id);
    const auto find_byte = [this](char byte) { return find(byte_token(byte)); };
    if (!byte_fallback_ ||
        !std::ranges::all_of(text, [&](char byte) { return find_byte(byte).has_value(); })) {
      return ids.push_back(*unknown_id_);
    }
    for (const char byte : text) ids.push_back(*find_byte(byte));
  }

  std::optional<std::int32_t> find(std::string_view text) const {
    const auto found = std::ranges::lower_bound(
        pieces_, text, {}, [](const Piece& piece) { return std::string_view(piece.text); });
    return found != pieces_.end() && found->text == text ? std::optional(found->id) : std::nullopt;
  }

  /// Sorted by text, so that those with the same start are together.
  std::vector<Piece> pieces_;
  std::optional<std::int32_t> unknown_id_;
  double unknown_score_ = 0;
  bool byte_fallback_ = false;
};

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
  if (type == "WordPiece") return word_piece(spec);
  if (type == "BPE") return Bpe(spec);
  if (type == "Unigram") return Unigram(spec);
  if (type == "Marian" && spec.at("pieces").is_binary()) return marian_model(spec);
  if (type != "WordLevel") refuse_stage("model", type);
  return [vocabulary = Vocabulary(spec)](std::string_view word, Ids& ids) {
    const std::optional<std::int32_t> id = vocabulary.find(word);
    ids.push_back(id ? *id : vocabulary.unknown());
  };
}

}  // namespace shardrun::data
