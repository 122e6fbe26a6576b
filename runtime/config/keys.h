#pragma once

#include <any>
#include <functional>
#include <limits>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/config/settings.h"

namespace shardrun::config {

enum class KeyClass { kHonoured, kHarmless, kUnsupported };

enum class Shape {
  kAny,
  kBoolean,
  kInteger,
  kNumber,
  /// Two numbers, kept as NAME[0] and NAME[1].
  kPair,
  kText,
  /// Made absolute.
  kPath,
  /// A path, a pattern such as train-*.parquet, or a list of them: the files that they name.
  kFiles,
  /// A path if there is one, and otherwise a hub id.
  kModel,
  /// An array, or text that commas divide.
  kList,
  /// One of `choices`, in any letter case.
  kChoice,
  /// Any number of `choices`, or a boolean.
  kChoices,
  /// An object, whose keys are in the table under NAME.KEY.
  kBlock,
  /// A block that may also be given as JSON text, as "key=value,...", or as the path of a file.
  kDocument,
};

struct Type {
  Shape shape = Shape::kAny;
  double min = -std::numeric_limits<double>::infinity();
  double max = std::numeric_limits<double>::infinity();
  bool excludes_min = false;
  bool excludes_max = false;
  /// Words, divided by spaces. `refused` are those that other trainers take and this one does not.
  std::string_view choices;
  std::string_view refused;
};

// Sums and products of two counts must not overflow.
inline constexpr double kMaxCount = 2e9;

inline constexpr Type kAnything{};
inline constexpr Type kBoolean{Shape::kBoolean};
inline constexpr Type kNumber{Shape::kNumber};
inline constexpr Type kNonNegative{Shape::kNumber, 0};
inline constexpr Type kFraction{Shape::kNumber, 0, 1};
inline constexpr Type kBeta{.shape = Shape::kNumber, .min = 0, .max = 1, .excludes_max = true};
inline constexpr Type kCount{Shape::kInteger, 0, kMaxCount};
inline constexpr Type kPositiveCount{Shape::kInteger, 1, kMaxCount};
inline constexpr Type kSteps{Shape::kNumber, 0, kMaxCount};
inline constexpr Type kSize{Shape::kInteger, 0};
inline constexpr Type kText{Shape::kText};
inline constexpr Type kPath{Shape::kPath};
inline constexpr Type kDocument{Shape::kDocument};
inline constexpr Type kPort{Shape::kInteger, 0, 65535};
inline constexpr int kMaxNodes = 4096;

constexpr Type one_of(std::string_view choices, std::string_view refused = "") {
  return {.shape = Shape::kChoice, .choices = choices, .refused = refused};
}

/// Whether a job that runs again in the same output folder is compared with the earlier one by a key's value.
/// That is for every key that changes the mathematics, except those of the model, the rows, the batch and the
/// precision, which are compared by what they resolve to.
enum class Rerun { kCompares, kSkips };

/// A key's other names in flags and files, divided by spaces.
struct Also {
  std::string_view spellings;
};

/// A job key's name in another trainer's file, and its default there.
struct Peer {
  std::string name;
  std::string_view fallback;
};

/// A job that has a DeepSpeed file takes `fallback`, if there is one, in place of its own default.
inline Peer in_deepspeed(const std::string& name, std::string_view fallback = "") {
  return {"deepspeed." + name, fallback};
}

inline Peer in_accelerate(const std::string& name, std::string_view fallback = "") {
  return {"accelerate_config.deepspeed_config." + name, fallback};
}

struct Key {
  /// Dotted, from the job's top level: "deepspeed.fp16.enabled".
  std::string name;
  KeyClass key_class = KeyClass::kHonoured;
  Type type;
  /// Honoured: the default. Unsupported: the values that ask for nothing, divided by spaces.
  std::string_view fallback;
  std::string_view description;
  /// Copies the value to its field, if that is a member of the struct that `target` points to.
  std::function<void(Settings& settings, std::any target)> fill;
  /// Its heading in `--help` and in docs/keys.md.
  std::string_view group;
  Rerun rerun = Rerun::kCompares;
  /// For a key of a DeepSpeed or an Accelerate file: the job key that it stands for, if there is one.
  std::string job_key;

  bool has_members() const { return type.shape == Shape::kBlock || type.shape == Shape::kDocument; }
  /// Whether `--help` and shell completion offer it.
  bool is_listed_flag() const {
    return key_class == KeyClass::kHonoured && name.find('.') == std::string::npos;
  }
};

/// Every key of every file. Flags and files are checked against it, it fills the structs of a Job, and
/// `--help`, shell completion and docs/keys.md are made from it.
class KeyTable {
 public:
  /// Later keys have this heading, and this `rerun` unless they set their own.
  void group(std::string_view heading, Rerun rerun);
  /// Later names are inside this block, which is added if it is new. "" is the top level.
  void enter(std::string_view block);

  // `names` are divided by spaces.
  /// `more` are any of: the field that takes the value, as in `&ModelConfig::revision`; a Rerun; an Also; and
  /// then Peers. A key without a field is read by one of the rules in parts.h.
  template <typename... More>
  void honoured(std::string_view names, const Type& type, std::string_view fallback, std::string_view meaning,
                const More&... more) {
    [[maybe_unused]] const std::size_t position = keys_.size();
    add(names, {.type = type, .fallback = fallback, .description = meaning});
    (apply(keys_[position], more), ...);
  }
  void harmless(std::string_view names, const Type& type, std::string_view reason);
  void unsupported(std::string_view names, std::string_view neutral, std::string_view reason);
  void alias(std::string_view spelling, std::string_view name);

  /// Follows aliases; null for an unknown name.
  const Key* find(const std::string& name) const;
  /// The valid name that an unknown one is likely to stand for; empty if none is close.
  std::string nearest_to(const std::string& name) const;

  const std::vector<Key>& keys() const { return keys_; }
  const std::map<std::string, std::string>& aliases() const { return aliases_; }

 private:
  void add(std::string_view names, Key key);
  template <typename Struct, typename Value>
  void apply(Key& key, Value Struct::* field) {
    key.fill = [name = key.name, field](Settings& settings, std::any target) {
      if (Struct** own = std::any_cast<Struct*>(&target)) settings.read(name, (*own)->*field);
    };
  }
  void apply(Key& key, Rerun rerun) { key.rerun = rerun; }
  void apply(const Key& key, Also also);
  void apply(const Key& key, const Peer& peer);

  std::string prefix_;
  std::string_view group_;
  Rerun rerun_ = Rerun::kCompares;
  std::vector<Key> keys_;
  std::map<std::string, std::size_t> positions_;
  std::map<std::string, std::string> aliases_;
};

const KeyTable& key_table();

void add_job_keys(KeyTable& t);
void add_lora_keys(KeyTable& t);
void add_chat_keys(KeyTable& t);
void add_task_keys(KeyTable& t);
void add_optimizer_keys(KeyTable& t);
void add_deepspeed_optimizer_keys(KeyTable& t);
void add_deepspeed_keys(KeyTable& table);
void add_accelerate_keys(KeyTable& table);
/// The Trainer's fsdp_config and Accelerate's take the same keys.
void add_fsdp_keys(KeyTable& table, std::string_view block);

/// A struct in which each member that is a key's field has that key's value.
template <typename Struct>
Struct read_fields(Settings& settings) {
  Struct target;
  for (const Key& key : key_table().keys()) {
    if (key.fill) key.fill(settings, &target);
  }
  return target;
}

// As the keys task and export_dtype spell them. Checkpoints hold these names, so they must not change.
std::string name_of(Task task);
std::string name_of(Precision precision);

/// "an integer from 0 to 3".
std::string describe(const Type& type);

/// The pieces between any of `separators`, without the spaces around them and without empty ones.
std::vector<std::string> split(std::string_view text, std::string_view separators = " ");

}  // namespace shardrun::config
