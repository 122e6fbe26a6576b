#include "runtime/data/tokenizer/unigram.h"

#include <algorithm>
#include <span>
#include <tuple>

#include "runtime/base/error.h"
#include "runtime/data/tokenizer/stages.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

/// An unknown character scores this much below the worst piece.
constexpr double kUnknownPenalty = 10;

}  // namespace

Unigram::Unigram(std::vector<Piece> pieces, std::optional<std::int32_t> unknown_id, bool byte_fallback)
    : pieces_(std::move(pieces)), unknown_id_(unknown_id), byte_fallback_(byte_fallback) {
  if (pieces_.empty() || unknown_id.value_or(0) < 0 || unknown_id.value_or(0) >= std::ssize(pieces_)) {
    throw InputError("its unk_id, {}, is not among its {} pieces", unknown_id.value_or(0), pieces_.size());
  }
  unknown_score_ = std::ranges::min_element(pieces_, {}, &Piece::score)->score - kUnknownPenalty;
  // Of two pieces with one text, the later counts.
  std::ranges::sort(pieces_, [](const Piece& a, const Piece& b) {
    return std::tie(a.text, b.id) < std::tie(b.text, a.id);
  });
  pieces_.erase(std::ranges::unique(pieces_, {}, &Piece::text).begin(), pieces_.end());
}

std::vector<Unigram::Step> Unigram::best_steps(std::string_view word) const {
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

void Unigram::operator()(std::string_view word, std::vector<std::int32_t>& ids) const {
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

void Unigram::append_unknown(std::string_view text, std::vector<std::int32_t>& ids) const {
  if (!unknown_id_) throw InputError("the tokenizer has no piece for {:?}, and no unk_id", excerpt(text));
  if (const auto id = find(text)) return ids.push_back(*id);
  const auto find_byte = [this](char byte) { return find(byte_token(byte)); };
  if (!byte_fallback_ || !std::ranges::all_of(text, [&](char byte) { return find_byte(byte).has_value(); })) {
    return ids.push_back(*unknown_id_);
  }
  for (const char byte : text) ids.push_back(*find_byte(byte));
}

std::optional<std::int32_t> Unigram::find(std::string_view text) const {
  const auto found = std::ranges::lower_bound(
      pieces_, text, {}, [](const Piece& piece) { return std::string_view(piece.text); });
  return found != pieces_.end() && found->text == text ? std::optional(found->id) : std::nullopt;
}

}  // namespace shardrun::data
