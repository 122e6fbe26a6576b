#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <type_traits>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/config/job.h"

namespace shardrun::config {

struct Key;

/// A checked value as text, in one spelling, so that equal values have equal text. The items of a list
/// are on lines of their own.
struct Entry {
  std::string value;
  Origin origin = Origin::kDefault;
  /// "--learning_rate", or "optimizer.params.lr in ds.json".
  std::string source;
  /// It was "auto", and has no value.
  bool automatic = false;
};

/// What the user wrote, by the key table's dotted names. A block has an entry of its own.
using Entries = std::map<std::string, Entry>;

/// Entries as the resolving code sees them: with defaults, and with a record of what it used.
class Settings {
 public:
  explicit Settings(Entries entries) : entries_(std::move(entries)) {}

  /// Null if the key is absent or "auto".
  const Entry* find(const std::string& key) const;
  bool has(const std::string& key) const { return find(key) != nullptr; }
  /// Whether the key was given that value. Unlike text(), it does not count as reading the key.
  bool is(const std::string& key, std::string_view value) const {
    return has(key) && find(key)->value == value;
  }
  bool is_auto(const std::string& key) const;
  /// By a flag, the job file or an Accelerate file: not a default, and not a DeepSpeed file's literal.
  bool given(const std::string& key) const;
  /// "--bf16 is true", for messages.
  std::string quote(const std::string& key) const;
  /// Throws an InputError in which each {} is the quote() of a key.
  [[noreturn]] void refuse(std::string_view message, const auto&... keys) const {
    throw InputError(fmt::runtime(message), quote(keys)...);
  }

  // The value or else the table's default. These put the key on record.
  std::string text(const std::string& key);
  double number(const std::string& key);
  std::int64_t integer(const std::string& key);
  bool boolean(const std::string& key) { return text(key) == "true"; }
  std::optional<std::int64_t> optional_integer(const std::string& key);
  std::vector<std::string> list(const std::string& key);
  /// The value's position among the key's choices.
  int choice(const std::string& key);
  /// Leaves `field` as it is if the key has neither a value nor a default. An enumeration's values are in the
  /// order of the key's choices.
  template <typename Value>
  void read(const std::string& key, Value& field) {
    if (text(key).empty()) return;
    if constexpr (std::is_same_v<Value, bool>) {
      field = boolean(key);
    } else if constexpr (std::is_enum_v<Value>) {
      field = static_cast<Value>(choice(key));
    } else if constexpr (std::is_integral_v<Value>) {
      field = static_cast<Value>(integer(key));
    } else if constexpr (std::is_floating_point_v<Value>) {
      field = number(key);
    } else if constexpr (std::is_same_v<Value, std::vector<std::string>>) {
      field = list(key);
    } else {
      field = text(key);
    }
  }
  /// Sets `field` only if the key has a value of its own.
  template <typename Value>
  void read(const std::string& key, std::optional<Value>& field) {
    Value value{};
    read(key, value);
    if (has(key)) field = value;
  }

  /// Gives `key` a value that follows from `cause`. It is an error if `key` has another one.
  void imply(const std::string& key, const std::string& value, const std::string& cause);
  /// The same, but a value that `key` already has stays.
  void suggest(const std::string& key, const std::string& value, const std::string& cause);
  /// The same, but a value that `key` already has gives way.
  void replace(const std::string& key, const std::string& value, const std::string& cause);
  /// Joins a DeepSpeed key to the job key of the same meaning. A literal must agree with a given value;
  /// "auto" takes the job's; an absent key takes a given value, or else `deepspeed_default` if there is one.
  void adopt(const std::string& deepspeed_key, const std::string& key,
             const std::string& deepspeed_default = "");
  /// Throws unless the two have the same value.
  void check_agreement(const std::string& key, const std::string& value, const std::string& cause) const;

  /// Puts on record a value that was worked out, replacing any earlier record of the key. Its origin is by
  /// default kAuto if the key is "auto", and otherwise kDerived.
  void derive(const std::string& key, const std::string& value, const std::string& reason,
              std::optional<Origin> origin = {});
  /// Counts a key, or all of a block, as read: it has had its effect through find(), or a note of its own.
  void account_for(const std::string& key);
  /// Names in one note each key that was given a value other than its default, and was never read.
  void note_unread();
  /// Throws if a key of the block was given and never read: `owner` does not take it.
  void refuse_unread(const std::string& block, const std::string& owner) const;

  template <typename... Args>
  void note(fmt::format_string<Args...> line, Args&&... args) {
    notes_.push_back(fmt::format(line, std::forward<Args>(args)...));
  }
  const std::vector<std::string>& notes() const { return notes_; }
  /// In the order of the key table.
  std::vector<Setting> record() const;

 private:
  Entries entries_;
  std::set<std::string> read_;
  /// By the key's place in the key table.
  std::map<std::pair<const Key*, std::string>, Setting> record_;
  std::vector<std::string> notes_;
};

}  // namespace shardrun::config
