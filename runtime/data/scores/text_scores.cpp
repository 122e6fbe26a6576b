#include "runtime/data/scores/text_scores.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include "runtime/data/scores/stemmer.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using Terms = std::vector<std::string>;

/// ROUGE sees only ASCII letters and digits.
Terms rouge_terms(std::string_view text) {
  std::string plain = absl::StrReplaceAll(text, {{"\u0130", "i "}, {"\u212a", "k"}});
  for (char& c : plain) c = absl::ascii_isalnum(c) ? absl::ascii_tolower(c) : ' ';
  Terms terms = absl::StrSplit(plain, ' ', absl::SkipEmpty());
  for (std::string& term : terms) {
    if (term.size() > 3) term = porter_stem(term);
  }
  return terms;
}

/// A sentence ends at a line's end, and at a full stop, a question mark or an exclamation mark before a
/// space.
std::vector<Terms> rouge_sentences(std::string_view text) {
  const std::string lines = absl::StrReplaceAll(text, {{". ", "\n"}, {"? ", "\n"}, {"! ", "\n"}});
  std::vector<Terms> sentences;
  for (const std::string_view line : absl::StrSplit(lines, '\n')) sentences.push_back(rouge_terms(line));
  return sentences;
}

/// Puts `before`, a space and `after` around and between the two characters of each pair that `matches`.
template <typename Matches>
std::string part_pairs(std::string_view text, std::string_view before, std::string_view after,
                       Matches matches) {
  std::string result;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (at + 1 < text.size() && matches(text[at], text[at + 1])) {
      result.append(before).append({text[at], ' ', text[at + 1]}).append(after);
      ++at;
    } else {
      result += text[at];
    }
  }
  return result;
}

/// The "13a" rules of the WMT evaluations: punctuation stands alone, except inside a number.
Terms bleu_terms(std::string_view text) {
  std::string clean(text);
  for (const auto& [old, fresh] :
       {std::pair("<skipped>", ""), std::pair("-\n", ""), std::pair("&quot;", "\""), std::pair("&amp;", "&"),
        std::pair("&lt;", "<"), std::pair("&gt;", ">")}) {
    absl::StrReplaceAll({{old, fresh}}, &clean);
  }
  std::string spaced = " ";
  for (std::size_t at = 0; at < clean.size();) {
    const char32_t c = next_character(clean, at);
    const bool alone = c < 0x80 && absl::ascii_ispunct(c) && c != '\'' && c != '-' && c != '.' && c != ',';
    if (alone) spaced += ' ';
    append(spaced, is_space(c) ? U' ' : c);
    if (alone) spaced += ' ';
  }
  const auto is_point = [](char c) { return c == '.' || c == ','; };
  spaced = part_pairs(spaced + ' ', "", " ",
                      [&](char a, char b) { return !absl::ascii_isdigit(a) && is_point(b); });
  spaced =
      part_pairs(spaced, " ", "", [&](char a, char b) { return is_point(a) && !absl::ascii_isdigit(b); });
  spaced = part_pairs(spaced, "", " ", [](char a, char b) { return absl::ascii_isdigit(a) && b == '-'; });
  return absl::StrSplit(spaced, ' ', absl::SkipEmpty());
}

std::size_t gram_count(const Terms& terms, std::size_t order) {
  return terms.size() >= order ? terms.size() - order + 1 : 0;
}

/// Each of the target's n-grams matches once at most.
double shared_grams(const Terms& prediction, const Terms& target, std::size_t order) {
  const auto gram = [order](const Terms& terms, std::size_t at) {
    return Terms(&terms[at], &terms[at] + order);
  };
  std::map<Terms, int> unmatched;
  for (std::size_t at = 0; at < gram_count(target, order); ++at) ++unmatched[gram(target, at)];
  double matches = 0;
  for (std::size_t at = 0; at < gram_count(prediction, order); ++at)
    matches += unmatched[gram(prediction, at)]-- > 0 ? 1 : 0;
  return matches;
}

/// The positions in `target` of a longest common subsequence.
std::vector<std::size_t> common_positions(const Terms& prediction, const Terms& target) {
  std::vector lengths(target.size() + 1, std::vector<int>(prediction.size() + 1));
  for (std::size_t i = 1; i <= target.size(); ++i) {
    for (std::size_t j = 1; j <= prediction.size(); ++j) {
      lengths[i][j] = target[i - 1] == prediction[j - 1] ? lengths[i - 1][j - 1] + 1
                                                         : std::max(lengths[i - 1][j], lengths[i][j - 1]);
    }
  }
  std::vector<std::size_t> positions;
  for (std::size_t i = target.size(), j = prediction.size(); i > 0 && j > 0;) {
    const bool same = target[i - 1] == prediction[j - 1];
    const bool skips_prediction = lengths[i][j - 1] > lengths[i - 1][j];
    if (same) positions.push_back(i - 1);
    if (same || skips_prediction) --j;
    if (same || !skips_prediction) --i;
  }
  return positions;
}

/// The target's words that are in a longest subsequence which their sentence shares with a predicted one.
Terms matched_by_sentence(std::string_view prediction, std::string_view target) {
  const std::vector<Terms> predicted = rouge_sentences(prediction);
  Terms matched;
  for (const Terms& sentence : rouge_sentences(target)) {
    std::set<std::size_t> positions;
    for (const Terms& other : predicted) {
      for (const std::size_t at : common_positions(other, sentence)) positions.insert(at);
    }
    for (const std::size_t at : positions) matched.push_back(sentence[at]);
  }
  return matched;
}

}  // namespace

void TextScores::add(std::string_view prediction, std::string_view target) {
  Terms ours = rouge_terms(prediction);
  Terms theirs = rouge_terms(target);
  const auto f1 = [&](double matches, std::size_t order) {
    return matches > 0
               ? 2 * matches / static_cast<double>(gram_count(ours, order) + gram_count(theirs, order))
               : 0;
  };
  ++sums_[kTexts];
  sums_[kRouge1] += f1(shared_grams(ours, theirs, 1), 1);
  sums_[kRouge2] += f1(shared_grams(ours, theirs, 2), 2);
  sums_[kRougeL] += f1(static_cast<double>(common_positions(ours, theirs).size()), 1);
  sums_[kRougeLsum] += f1(shared_grams(matched_by_sentence(prediction, target), ours, 1), 1);

  ours = bleu_terms(prediction);
  theirs = bleu_terms(target);
  sums_[kTargetWords] += static_cast<double>(theirs.size());
  for (std::size_t i = 0; i < kOrders; ++i) {
    sums_[kMatches + i] += shared_grams(ours, theirs, i + 1);
    sums_[kGrams + i] += static_cast<double>(gram_count(ours, i + 1));
  }
}

std::map<std::string, double> TextScores::results() const {
  std::map<std::string, double> scores{{kNames.back(), bleu()}};
  for (const Sum sum : {kRouge1, kRouge2, kRougeL, kRougeLsum})
    scores[kNames[sum]] = 100 * sums_[sum] / std::max(sums_[kTexts], 1.0);
  return scores;
}

double TextScores::bleu() const {
  if (sums_[kMatches] == 0 || sums_[kGrams + kOrders - 1] == 0) return 0;
  double logarithm = std::min(0.0, 1 - (sums_[kTargetWords] / sums_[kGrams]));
  // An order without a match counts half of one, and the next such order a quarter.
  double stand_in = 1;
  for (std::size_t i = 0; i < kOrders; ++i) {
    if (sums_[kMatches + i] == 0) stand_in /= 2;
    logarithm +=
        std::log((sums_[kMatches + i] > 0 ? sums_[kMatches + i] : stand_in) / sums_[kGrams + i]) / kOrders;
  }
  return 100 * std::exp(logarithm);
}

}  // namespace shardrun::data
