#include "runtime/models/settings.h"

#include <algorithm>
#include <limits>
#include <sstream>
#include <utility>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/base/text.h"

namespace shardrun::models {

using nlohmann::json;

Settings::Settings(json fields, std::string source, std::set<std::string>* asked)
    : fields_(std::make_shared<const json>(std::move(fields))), source_(std::move(source)), asked_(asked) {}

const json& Settings::field(const std::string& key) const {
  static const json absent;
  if (asked_ != nullptr) asked_->insert(key);
  const auto found = fields_->find(key);
  return found == fields_->end() ? absent : *found;
}

std::string Settings::complaint(const std::string& key, std::string_view advice) const {
  constexpr std::size_t kLongest = 80;
  std::string value = fields_->contains(key) ? field(key).dump(-1, ' ', true) : "missing";
  if (value.size() > kLongest) value = value.substr(0, kLongest) + "...";
  return fmt::format("{}: {}{} is {}; {}", source_, prefix_, key, value, advice);
}

void Settings::reject(const std::string& key, std::string_view advice) const {
  throw InputError("{}", complaint(key, advice));
}

void Settings::lack(const std::string& key, std::string_view advice) const {
  throw NotBuiltIn("{}", complaint(key, advice));
}

Settings Settings::section(const std::string& key) const {
  if (has(key) && !field(key).is_object()) reject(key, "use a JSON object");
  Settings inner(has(key) ? field(key) : json::object(), source_);
  inner.prefix_ = prefix_ + key + ".";
  return inner;
}

bool Settings::empty() const { return fields_->empty(); }

bool Settings::has(const std::string& key) const { return !field(key).is_null(); }

bool Settings::flag(const std::string& key) const {
  if (!field(key).is_boolean()) reject(key, "use true or false");
  return field(key).get<bool>();
}

std::string Settings::text(const std::string& key) const {
  if (!field(key).is_string()) reject(key, "use a string");
  return field(key).get<std::string>();
}

std::vector<std::string> Settings::words(const std::string& key,
                                         const std::vector<std::string>& known) const {
  std::vector<std::string> found;
  if (field(key).is_string()) {
    std::string joined = lower_case(text(key));
    std::erase(joined, ' ');
    std::istringstream parts(joined);
    for (std::string word; std::getline(parts, word, '|');) found.push_back(word);
  } else {
    for (const json& word : field(key))
      found.push_back(word.is_string() ? word.get<std::string>() : word.dump());
  }
  // Files spell an empty list in several ways.
  std::erase_if(found, [](const std::string& word) { return word.empty() || lower_case(word) == "none"; });
  for (const std::string& word : found) {
    if (std::ranges::count(known, word) == 0)
      reject(key, fmt::format("it may list {}", fmt::join(known, " and ")));
  }
  return found;
}

std::int64_t Settings::integer(const std::string& key, std::int64_t least, std::int64_t most) const {
  const json& value = field(key);
  if (!value.is_number_integer() || value.get<double>() < static_cast<double>(least) ||
      value.get<double>() > static_cast<double>(most)) {
    reject(key, fmt::format("use a whole number from {} to {}", least, most));
  }
  return value.get<std::int64_t>();
}

std::int64_t Settings::size(const std::string& key) const { return integer(key, 1, std::int64_t{1} << 26); }

std::int64_t Settings::layer_count(const std::string& key) const { return integer(key, 0, 10'000); }

std::int64_t Settings::divisor(const std::string& key, const std::string& width_key) const {
  if (size(width_key) % size(key) != 0) {
    reject(key, fmt::format("use a number that divides {}, which is {}", width_key, size(width_key)));
  }
  return size(key);
}

double Settings::number(const std::string& key) const {
  const json& value = field(key);
  if (!value.is_number() || value.get<double>() < 0) reject(key, "use a number that is not negative");
  return value.get<double>();
}

double Settings::positive(const std::string& key) const {
  const json& value = field(key);
  if (!value.is_number() || value.get<double>() <= 0) reject(key, "use a positive number");
  return value.get<double>();
}

double Settings::probability(const std::string& key) const {
  const json& value = field(key);
  if (!value.is_number() || value.get<double>() < 0 || value.get<double>() > 1) {
    reject(key, "use a probability from 0 to 1");
  }
  return value.get<double>();
}

double Settings::deviation() const {
  const double range = number("initializer_range");
  return range > 0 ? range : 0.02;
}

std::optional<std::int64_t> Settings::padding_row() const {
  if (!has("pad_token_id")) return std::nullopt;
  const std::int64_t words = size("vocab_size");
  return (integer("pad_token_id", -words, words - 1) + words) % words;
}

std::optional<std::int64_t> Settings::pad_token() const {
  if (!has("pad_token_id")) return std::nullopt;
  using Limits = std::numeric_limits<std::int32_t>;
  return integer("pad_token_id", Limits::min(), Limits::max());
}

}  // namespace shardrun::models
