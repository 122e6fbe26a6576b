#include "runtime/data/scores/stemmer.h"

#include <algorithm>
#include <initializer_list>
#include <map>
#include <string_view>
#include <utility>

namespace shardrun::data {
namespace {

using Endings = std::initializer_list<std::pair<std::string_view, std::string_view>>;

/// A 'v' for each vowel and a 'c' for each consonant. A y after a consonant is a vowel.
std::string sounds_of(std::string_view word) {
  std::string sounds;
  for (const char letter : word) {
    const bool vowel = letter == 'y' ? sounds.ends_with('c')
                                     : std::string_view("aeiou").find(letter) != std::string_view::npos;
    sounds += vowel ? 'v' : 'c';
  }
  return sounds;
}

/// Porter's measure of the word without its last `dropped` letters: how often a consonant follows a vowel.
int measure_of(std::string_view word, std::size_t dropped = 0) {
  const std::string sounds = sounds_of(word.substr(0, word.size() - dropped));
  int count = 0;
  for (std::size_t i = 1; i < sounds.size(); ++i) count += sounds[i - 1] == 'v' && sounds[i] == 'c' ? 1 : 0;
  return count;
}

bool ends_in_short_syllable(std::string_view word) {
  const std::string sounds = sounds_of(word);
  return sounds == "vc" || (sounds.ends_with("cvc") && word.find_last_of("wxy") != word.size() - 1);
}

/// Only the first ending that the word has counts, and it stays unless the rest has this measure.
void swap_ending(std::string& word, int least_measure, Endings endings) {
  const auto* found =
      std::ranges::find_if(endings, [&](const auto& rule) { return word.ends_with(rule.first); });
  if (found == endings.end() || measure_of(word, found->first.size()) < least_measure) return;
  word.replace(word.size() - found->first.size(), found->first.size(), found->second);
}

void drop_tense(std::string& word) {
  if (word.ends_with("ied")) return swap_ending(word, 0, {{"ied", word.size() == 4 ? "ie" : "i"}});
  if (word.ends_with("eed")) return swap_ending(word, 1, {{"eed", "ee"}});
  const std::size_t length = word.ends_with("ed") ? 2 : word.ends_with("ing") ? 3 : 0;
  if (length == 0 || sounds_of(word).find('v') >= word.size() - length) return;
  word.resize(word.size() - length);
  if (word.size() > 1 && word.back() == word[word.size() - 2] && sounds_of(word).ends_with('c')) {
    if (word.find_last_of("lsz") != word.size() - 1) word.pop_back();
  } else if (word.ends_with("at") || word.ends_with("bl") || word.ends_with("iz") ||
             (measure_of(word) == 1 && ends_in_short_syllable(word))) {
    word += 'e';
  }
}

void drop_suffixes(std::string& word) {
  swap_ending(word, 1, {{"alli", "al"}});
  if (word.ends_with("logi") && measure_of(word, 3) > 0) word.pop_back();
  swap_ending(word, 1, {{"ational", "ate"}, {"tional", "tion"}, {"enci", "ence"},   {"anci", "ance"},
                        {"izer", "ize"},    {"bli", "ble"},     {"entli", "ent"},   {"eli", "e"},
                        {"ousli", "ous"},   {"ization", "ize"}, {"ation", "ate"},   {"ator", "ate"},
                        {"alism", "al"},    {"iveness", "ive"}, {"fulness", "ful"}, {"ousness", "ous"},
                        {"aliti", "al"},    {"iviti", "ive"},   {"biliti", "ble"},  {"fulli", "ful"}});
  swap_ending(word, 1,
              {{"icate", "ic"},
               {"ative", ""},
               {"alize", "al"},
               {"iciti", "ic"},
               {"ical", "ic"},
               {"ful", ""},
               {"ness", ""}});
  if (word.ends_with("sion") || word.ends_with("tion")) return swap_ending(word, 2, {{"ion", ""}});
  for (const std::string_view ending : {"al", "ance", "ence", "er", "ic", "able", "ible", "ant", "ement",
                                        "ment", "ent", "ou", "ism", "ate", "iti", "ous", "ive", "ize"}) {
    if (word.ends_with(ending)) return swap_ending(word, 2, {{ending, ""}});
  }
}

}  // namespace

std::string porter_stem(std::string word) {
  static const std::map<std::string, std::string> irregular{
      {"skies", "sky"},       {"dying", "die"},        {"lying", "lie"},       {"tying", "tie"},
      {"news", "news"},       {"innings", "inning"},   {"inning", "inning"},   {"outings", "outing"},
      {"outing", "outing"},   {"cannings", "canning"}, {"canning", "canning"}, {"howe", "howe"},
      {"proceed", "proceed"}, {"exceed", "exceed"},    {"succeed", "succeed"}};
  if (const auto found = irregular.find(word); found != irregular.end()) return found->second;
  swap_ending(word, 0, {{"sses", "ss"}, {"ies", word.size() == 4 ? "ie" : "i"}, {"ss", "ss"}, {"s", ""}});
  drop_tense(word);
  if (word.size() > 2 && word.ends_with('y') && sounds_of(word)[word.size() - 2] == 'c') word.back() = 'i';
  drop_suffixes(word);
  if (word.ends_with('e')) {
    const int measure = measure_of(word, 1);
    if (measure > 1 || (measure == 1 && !ends_in_short_syllable(word.substr(0, word.size() - 1))))
      word.pop_back();
  }
  if (word.ends_with("ll") && measure_of(word, 1) > 1) word.pop_back();
  return word;
}

}  // namespace shardrun::data
