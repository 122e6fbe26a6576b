#pragma once

#include <string>

namespace shardrun::data {

/// Porter's stem of a word in lower case, with the departures that NLTK makes by default, since ROUGE is
/// reported with those. Snowball's version of the algorithm lacks them.
std::string porter_stem(std::string word);

}  // namespace shardrun::data
