#pragma once

#include <limits>
#include <map>
#include <string>
#include <string_view>
#include <vector>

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
inline constexpr Type kStage{Shape::kInteger, 0, 3};

constexpr Type one_of(std::string_view choices, std::string_view refused = "") {
  return {.shape = Shape::kChoice, .choices = choices, .refused = refused};
}

inline constexpr Type kOffloadDevice = one_of("none cpu nvme");

struct Key {
  /// Dotted, from the job's top level: "deepspeed.fp16.enabled".
  std::string name;
  KeyClass key_class = KeyClass::kHonoured;
  Type type;
  /// Honoured: the default. Unsupported: the values that ask for nothing, divided by spaces.
  std::string_view fallback;
  std::string_view description;
};

/// Every key of every file. The readers check against it, and the reference pages are made from it.
class KeyTable {
 public:
  /// Later names are inside this block, which is added if it is new. "" is the top level.
  void enter(std::string_view block);

  // `names` are divided by spaces.
  void honoured(std::string_view name, const Type& type, std::string_view fallback, std::string_view meaning);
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
  void add(std::string_view names, const Key& key);

  std::string prefix_;
  std::vector<Key> keys_;
  std::map<std::string, std::size_t> positions_;
  std::map<std::string, std::string> aliases_;
};

const KeyTable& key_table();

void add_job_keys(KeyTable& table);
void add_model_keys(KeyTable& t);
void add_data_keys(KeyTable& t);
void add_optimizer_keys(KeyTable& t);
void add_deepspeed_optimizer_keys(KeyTable& t);
void add_launch_keys(KeyTable& t);
void add_output_keys(KeyTable& t);
void add_deepspeed_keys(KeyTable& table);
void add_accelerate_keys(KeyTable& table);
/// The Trainer's fsdp_config and Accelerate's take the same keys.
void add_fsdp_keys(KeyTable& table, std::string_view block);

/// "an integer from 0 to 3".
std::string describe(const Type& type);

/// The pieces between any of `separators`, without the spaces around them and without empty ones.
std::vector<std::string> split(std::string_view text, std::string_view separators = " ");

}  // namespace shardrun::config
