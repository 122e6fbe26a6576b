#pragma once

#include <array>
#include <map>
#include <span>
#include <string>
#include <string_view>

namespace shardrun::data {

/// How near generated texts come to their targets, from 0 to 100. The ROUGE scores are the mean F1 that the
/// rouge-score package gives with its stemmer, and BLEU is sacreBLEU's over the whole corpus, with its
/// defaults.
class TextScores {
 public:
  static constexpr std::array kNames{"rouge1", "rouge2", "rougeL", "rougeLsum", "bleu"};

  void add(std::string_view prediction, std::string_view target);
  /// Those of several objects add up to the sums of all their texts.
  std::span<double> sums() { return sums_; }
  /// By kNames.
  std::map<std::string, double> results() const;

 private:
  static constexpr std::size_t kOrders = 4;
  /// Where each sum is. kMatches and kGrams start one for each order of n-gram.
  enum Sum : std::size_t {
    kRouge1,
    kRouge2,
    kRougeL,
    kRougeLsum,
    kTexts,
    kTargetWords,
    kMatches,
    kGrams = kMatches + kOrders
  };

  double bleu() const;

  std::array<double, kGrams + kOrders> sums_{};
};

}  // namespace shardrun::data
