#include "runtime/config/reader.h"

#include <algorithm>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/base/text.h"
#include "runtime/config/syntax.h"
#include "runtime/config/values.h"

namespace shardrun::config {
namespace {

using Json = nlohmann::json;

/// A data set that is named as a settings file has any number.
constexpr std::size_t kMostProblemsShown = 100;

bool is_word(const Json& value, std::string_view word) {
  return value.is_string() && lower_case(value.get_ref<const std::string&>()) == word;
}

/// Values that stand for leaving the key out.
bool is_absent(const Key& key, const Json& value, const Place& place) {
  const Shape shape = key.type.shape;
  if (value.is_null() || (is_word(value, "") && key.name != "text_column_delimiter")) return true;
  if (shape == Shape::kDocument) return value == false;
  // Accelerate writes "none" for a path or a number that was not chosen.
  return place.origin == Origin::kAccelerateFile && is_word(value, "none") && shape != Shape::kChoice;
}

std::string describe_unknown(const std::string& name, bool dotted, const Place& place) {
  // Escaped, since a character that cannot be seen may be all that is wrong.
  const std::string escaped = show(name.substr(place.prefix.size()));
  const bool plain = escaped.find_first_of("\\ ") == std::string::npos && escaped.ends_with('"');
  const std::string source = place.source(plain ? name : place.prefix + escaped);
  if (dotted) {
    return fmt::format("unknown key {}; {}", source,
                       place.file.empty()
                           ? "only a job's top-level keys are flags, and the others are nested objects"
                           : "write nested objects in place of dots");
  }
  if (place.origin == Origin::kJobFile && key_table().find("deepspeed." + name) != nullptr) {
    return source + " is a DeepSpeed key, not a job key; name a DeepSpeed file with --deepspeed";
  }
  const std::string meant = key_table().nearest_to(name);
  if (meant.empty()) return fmt::format("unknown key {}; remove it", source);
  return fmt::format("unknown key {}; the nearest valid one is {}{}", source, place.file.empty() ? "--" : "",
                     meant.substr(place.prefix.size()));
}

}  // namespace

std::string Place::source(const std::string& name) const {
  const std::string written = name.starts_with(prefix) ? name.substr(prefix.size()) : name;
  return file.empty() ? "--" + written : fmt::format("{} in {}", written, file);
}

bool is_comment(const std::string& key) {
  const std::string word = lower_case(key.substr(std::min(key.size(), key.find_first_not_of("_$"))));
  return word.starts_with("comment") || key.starts_with("//") || key.starts_with('#') || key == "$schema";
}

const Key* Reader::find(const std::string& block, const std::string& member, const Place& place) {
  const bool dotted = member.find('.') != std::string::npos;
  const Key* key = dotted ? nullptr : key_table().find(block + member);
  if (key == nullptr) complain([&] { return describe_unknown(block + member, dotted, place); });
  return key;
}

bool Reader::read(const std::string& name, const Json& value, const Place& place) {
  return attempt([&] { read_value(*key_table().find(name), value, place.source(name), place); });
}

bool Reader::attempt(const std::function<void()>& step) {
  try {
    step();
    return true;
  } catch (const InputError& error) {
    complain([&] { return error.what(); });
    return false;
  }
}

void Reader::complain(const std::function<std::string()>& problem) {
  if (++problem_count_ <= kMostProblemsShown) problems_.push_back(problem());
}

std::string Reader::problems() const {
  if (problem_count_ <= 1) return problems_.empty() ? "" : problems_.front();
  return fmt::format("the settings have {} problems:\n  {}{}", problem_count_, fmt::join(problems_, "\n  "),
                     problem_count_ > problems_.size() ? "\n  ..." : "");
}

void Reader::read_value(const Key& key, const Json& value, const std::string& source, const Place& place) {
  // In TRL, None is not this key's default: it means that rows are not cut.
  if (key.name == "max_length" && value.is_null()) return read_value(key, kMaxCount, source, place);
  if (is_absent(key, value, place)) return;
  const bool may_be_auto = place.origin == Origin::kDeepSpeedFile || place.origin == Origin::kAccelerateFile;
  const bool automatic = may_be_auto && is_word(value, "auto");
  if (key.key_class == KeyClass::kUnsupported) {
    if (is_neutral(key, value)) return;
    throw InputError("{} is {}, which is not supported; remove it. {}", source, show(value), key.description);
  }
  const auto entry_of = [&](const Type& type, const Json& item) {
    return Entry{automatic ? "" : checked_value(type, item, source, place.folder), place.origin, source,
                 automatic};
  };
  if (key.key_class == KeyClass::kHarmless) {
    if (!automatic) checked_value(key.type, value, source, place.folder);
    ignore(key.name);
  } else if (key.type.shape == Shape::kDocument) {
    read_document(key, value, place);
  } else if (key.type.shape == Shape::kBlock) {
    read_block(key, value, place);
  } else if (key.type.shape == Shape::kPair) {
    if (!automatic && (!value.is_array() || value.size() != 2)) refuse(key.type, value, source);
    for (const int i : {0, 1})
      store(fmt::format("{}[{}]", key.name, i), entry_of(key.type, automatic ? value : value[i]));
  } else {
    const bool truth = value.is_boolean() || is_word(value, "true") || is_word(value, "false");
    store(key.name, entry_of(truth && key.name == "resume_from_checkpoint" ? kBoolean : key.type, value));
  }
}

Json Reader::read_file(const std::filesystem::path& path, bool yaml) {
  files_.push_back(path);
  const std::string content = read_settings_file(path);
  return yaml ? parse_yaml(content, path.string()) : parse_json(content, path.string());
}

void Reader::read_document(const Key& key, const Json& value, const Place& place) {
  Place inner = place;
  if (key.name == "deepspeed") inner.origin = Origin::kDeepSpeedFile;
  if (key.name == "accelerate_config") inner.origin = Origin::kAccelerateFile;
  if (!value.is_string()) return read_block(key, value, inner);

  const std::string text = value.get<std::string>();
  const std::string source = place.source(key.name);
  if ((key.name == "optim_args" || key.name == "rdzv_conf") && !text.starts_with('{')) {
    return read_block(key, parse_assignments(text, source), inner);
  }
  if (text.find_first_not_of(" \t\r\n") == text.find('{')) {
    return read_block(key, parse_json(text, source), inner);
  }

  const std::filesystem::path path = absolute_path(text, place.folder);
  if (!path_exists(path)) {
    throw InputError("{} is {}, but {} does not exist", source, show(value), path.string());
  }
  inner = {.origin = inner.origin,
           .file = path.filename().string(),
           .folder = path.parent_path(),
           .prefix = key.name + '.'};
  read_block(key, read_file(path, key.name == "accelerate_config" && path.extension() != ".json"), inner);
}

void Reader::read_block(const Key& key, const Json& value, const Place& place) {
  if (key.name == "deepspeed.zero_optimization" && value.is_boolean()) {
    return read_block(key, {{"stage", value == true ? 1 : 0}}, place);
  }
  const std::string source = key.name + '.' == place.prefix ? place.file : place.source(key.name);
  if (!value.is_object()) refuse(key.type, value, source);
  entries_[key.name] = {.value = "true", .origin = place.origin, .source = source};
  if (key.name == "accelerate_config") accelerate_folder_ = place.folder;
  // An unsupported type explains a file better than the parameters that only it has.
  for (const char* first : {"type", "distributed_type"}) {
    const std::string name = key.name + '.' + first;
    if (value.contains(first) && key_table().find(name) != nullptr && !read(name, value[first], place))
      return;
  }
  for (const auto& [member, content] : value.items()) {
    if (!is_comment(member) && find(key.name + '.', member, place) != nullptr)
      read(key.name + '.' + member, content, place);
  }
}

void Reader::store(const std::string& name, Entry entry) {
  const auto earlier = entries_.find(name);
  if (earlier != entries_.end() && earlier->second.value != entry.value) {
    throw InputError(
        "{} and {} are one setting with different values, and only one of them can apply; keep one",
        earlier->second.source, entry.source);
  }
  entries_[name] = std::move(entry);
}

void Reader::ignore(const std::string& name) {
  // A block with nothing but harmless keys is named in place of them.
  const std::string block = name.substr(0, name.rfind('.') + 1);
  const bool whole = !block.empty() && std::ranges::none_of(key_table().keys(), [&](const Key& key) {
    return key.name.starts_with(block) && key.key_class != KeyClass::kHarmless;
  });
  const std::string named = whole ? block.substr(0, block.size() - 1) : name;
  const std::string leaf = named.substr(named.rfind('.') + 1);
  // The last part alone could be taken for a key of the job's own.
  const Key* namesake = key_table().find(leaf);
  const std::string& shown = namesake != nullptr && namesake->key_class != KeyClass::kHarmless ? named : leaf;
  if (std::ranges::find(ignored_, shown) == ignored_.end()) ignored_.push_back(shown);
}

}  // namespace shardrun::config
