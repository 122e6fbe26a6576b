#include "runtime/config/settings.h"

#include <algorithm>
#include <stdexcept>

#include <fmt/ranges.h>

#include "runtime/config/keys.h"
#include "runtime/config/syntax.h"

namespace shardrun::config {
namespace {

std::string default_of(const std::string& name) {
  const Key* key = key_table().find(name);
  if (key == nullptr) throw std::logic_error(name + " is not in the key table");
  return std::string(key->fallback);
}

std::string on_one_line(const std::string& value) {
  return fmt::format("{}", fmt::join(split(value, "\n"), ","));
}

}  // namespace

const Entry* Settings::find(const std::string& key) const {
  const auto found = entries_.find(key);
  return found == entries_.end() || found->second.automatic ? nullptr : &found->second;
}

bool Settings::is_auto(const std::string& key) const { return entries_.contains(key) && !has(key); }

bool Settings::given(const std::string& key) const {
  const Entry* entry = find(key);
  return entry != nullptr && (entry->origin == Origin::kFlag || entry->origin == Origin::kJobFile ||
                              entry->origin == Origin::kAccelerateFile);
}

std::string Settings::quote(const std::string& key) const {
  const Entry* entry = find(key);
  if (entry == nullptr) return fmt::format("{} is {}", key, default_of(key));
  const bool written = entry->origin != Origin::kDefault && entry->origin != Origin::kAuto;
  return fmt::format("{} is {}", written ? entry->source : key, on_one_line(entry->value));
}

std::string Settings::text(const std::string& key) {
  const Entry* found = find(key);
  Entry entry = found != nullptr ? *found : Entry{.value = default_of(key), .source = "default"};
  if (read_.insert(key).second && !entry.value.empty()) {
    derive(key, on_one_line(entry.value), entry.source, entry.origin);
  }
  return std::move(entry.value);
}

double Settings::number(const std::string& key) { return parse_number(text(key)).value(); }

std::int64_t Settings::integer(const std::string& key) {
  // Sizes that mean "no limit" are written as 1e30, or as 2^63 - 1, which a double rounds up.
  const double value = number(key);
  return value >= 0x1p63 ? INT64_MAX : static_cast<std::int64_t>(value);
}

std::optional<std::int64_t> Settings::optional_integer(const std::string& key) {
  return has(key) ? std::optional(integer(key)) : std::nullopt;
}

std::vector<std::string> Settings::list(const std::string& key) { return split(text(key), "\n"); }

int Settings::choice(const std::string& key) {
  const std::vector<std::string> choices = split(key_table().find(key)->type.choices);
  return static_cast<int>(std::ranges::find(choices, text(key)) - choices.begin());
}

void Settings::check_agreement(const std::string& key, const std::string& value,
                               const std::string& cause) const {
  if (entries_.at(key).value == value) return;
  const bool could_be_auto = entries_.at(cause).origin == Origin::kDeepSpeedFile;
  throw InputError("{}, but {}; make them agree, or {}", quote(key), quote(cause),
                   could_be_auto ? "write \"auto\" in the DeepSpeed configuration" : "remove one");
}

void Settings::imply(const std::string& key, const std::string& value, const std::string& cause) {
  if (has(key)) check_agreement(key, value, cause);
  suggest(key, value, cause);
}

void Settings::suggest(const std::string& key, const std::string& value, const std::string& cause) {
  read_.insert(cause);
  const Entry& reason = entries_.at(cause);
  entries_.try_emplace(key, Entry{.value = value, .origin = reason.origin, .source = reason.source});
}

void Settings::replace(const std::string& key, const std::string& value, const std::string& cause) {
  entries_.erase(key);
  suggest(key, value, cause);
}

void Settings::adopt(const std::string& deepspeed_key, const std::string& key,
                     const std::string& deepspeed_default) {
  if (const Entry* literal = find(deepspeed_key)) {
    imply(key, literal->value, deepspeed_key);
  } else if (is_auto(deepspeed_key)) {
    const std::string source = fmt::format("\"auto\" for {}", entries_.at(deepspeed_key).source);
    if (!default_of(key).empty()) entries_.try_emplace(key, Entry{default_of(key), Origin::kAuto, source});
  } else if (!deepspeed_default.empty()) {
    entries_.try_emplace(key, Entry{deepspeed_default, Origin::kDefault, "DeepSpeed's default"});
  }
}

void Settings::derive(const std::string& key, const std::string& value, const std::string& reason,
                      std::optional<Origin> origin) {
  read_.insert(key);
  if (!origin) origin = is_auto(key) ? Origin::kAuto : Origin::kDerived;
  record_[{key_table().find(key), key}] = {.key = key, .value = value, .origin = *origin, .source = reason};
}

std::vector<Setting> Settings::record() const {
  std::vector<Setting> settings;
  settings.reserve(record_.size());
  for (const auto& [place, setting] : record_) settings.push_back(setting);
  return settings;
}

void Settings::account_for(const std::string& key) {
  for (const auto& [name, entry] : entries_) {
    if (name == key || name.starts_with(key + '.')) read_.insert(name);
  }
}

void Settings::note_unread() {
  std::vector<std::string> unread;
  for (const auto& [name, entry] : entries_) {
    const bool written =
        !entry.automatic && entry.origin != Origin::kDefault && entry.origin != Origin::kAuto;
    if (!written || read_.contains(name)) continue;
    const Key& key = *key_table().find(name.substr(0, name.find('[')));
    if (key.has_members() || entry.value == key.fallback) continue;
    const std::string spelling = entry.source.substr(0, entry.source.find(' '));
    if (std::ranges::find(unread, spelling) == unread.end()) unread.push_back(spelling);
  }
  if (!unread.empty()) note("without effect beside the other settings: {}", fmt::join(unread, ", "));
}

void Settings::refuse_unread(const std::string& block, const std::string& owner) const {
  for (const auto& [key, entry] : entries_) {
    if (key.starts_with(block + '.') && !entry.automatic && !read_.contains(key)) {
      throw InputError("{} is not a setting of {}; remove it", entry.source, owner);
    }
  }
}

}  // namespace shardrun::config
