#include "runtime/weights/torch_file.h"

#include <algorithm>
#include <array>
#include <functional>
#include <set>
#include <utility>

#include <fmt/ranges.h>

#include "runtime/weights/pickle.h"
#include "runtime/weights/zip.h"

namespace shardrun::weights {
namespace {

using Kind = Object::Kind;
using Objects = std::vector<const Object*>;

constexpr std::size_t kMaxDimensions = 16;
constexpr std::size_t kLongestName = 1024;
/// Keeps products with an element's size from overflowing.
constexpr std::int64_t kMaxElements = std::int64_t{1} << 56;

struct ElementType {
  std::string_view storage;
  std::string_view dtype;
  std::int64_t bytes;
};

constexpr std::array<ElementType, 12> kTypes{{
    {"FloatStorage", "F32", 4},
    {"HalfStorage", "F16", 2},
    {"BFloat16Storage", "BF16", 2},
    {"DoubleStorage", "F64", 8},
    {"LongStorage", "I64", 8},
    {"IntStorage", "I32", 4},
    {"ShortStorage", "I16", 2},
    {"CharStorage", "I8", 1},
    {"ByteStorage", "U8", 1},
    {"BoolStorage", "BOOL", 1},
    {"ComplexFloatStorage", "C64", 8},
    {"ComplexDoubleStorage", "C128", 16},
}};

constexpr std::string_view kOrderedDictionary = "collections.OrderedDict";
constexpr std::string_view kTensor = "torch._utils._rebuild_tensor";
constexpr std::string_view kParameter = "torch._utils._rebuild_parameter";
constexpr std::string_view kWithAttributes = "torch._tensor._rebuild_from_type_v2";

const ElementType* find_type(std::string_view global) {
  for (const std::string_view module : {"torch.", "torch.cuda."}) {
    if (!global.starts_with(module)) continue;
    const auto found = std::ranges::find(kTypes, global.substr(module.size()), &ElementType::storage);
    if (found != kTypes.end()) return &*found;
  }
  return nullptr;
}

bool is_allowed(const std::string& global) {
  static const std::set<std::string, std::less<>> known = {std::string(kOrderedDictionary),
                                                           std::string(kTensor),
                                                           std::string(kTensor) + "_v2",
                                                           std::string(kParameter),
                                                           std::string(kWithAttributes),
                                                           std::string(kParameter) + "_with_state",
                                                           "torch.Tensor",
                                                           "torch.Size",
                                                           "torch.nn.parameter.Parameter",
                                                           "_codecs.encode"};
  return known.contains(global) || find_type(global) != nullptr;
}

/// The part of one of the file's storages that a persistent id stands for.
struct Storage {
  std::string key;
  const ElementType* type = nullptr;
  /// Of the whole storage.
  std::int64_t numel = 0;
  /// Only the oldest files have parts that start later.
  std::int64_t first = 0;
};

/// Makes sense of the objects that describe one tensor.
class TensorReader {
 public:
  TensorReader(const File& file, const std::string& name)
      : file_(file), subject_(name.empty() ? "a tensor" : fmt::format("the tensor {:?}", name)) {}

  Storage storage(const Object& reference) const {
    if (reference.kind != Kind::kPersistent) fail("has no storage");
    const Objects& id = sequence(*reference.arguments, 5);
    Storage found = {id[2]->text, find_type(id[1]->text), size(*id[4])};
    if (found.type == nullptr || id[2]->kind != Kind::kText || found.key.size() > kLongestName) {
      fail("has a storage of no known type or name");
    }
    if (id.size() > 5 && id[5]->kind != Kind::kNone) found.first = size(*sequence(*id[5], 3)[1]);
    return found;
  }

  /// The arguments of the call that makes the tensor, which may be inside those that make it a parameter
  /// or give it attributes. Null for what is no tensor.
  const Objects* tensor_arguments(const Object& value) const {
    if (value.kind != Kind::kCall) return nullptr;
    const std::string* function = &value.text;
    const Object* arguments = value.arguments;
    if (*function == kWithAttributes) {
      const Objects& parts = sequence(*arguments, 3);
      function = &parts[0]->text;
      arguments = parts[2];
    }
    if (function->starts_with(kParameter)) {
      const Object& inner = *sequence(*arguments, 1)[0];
      if (inner.kind != Kind::kCall || !inner.text.starts_with(kTensor))
        fail("is a parameter without values");
      return &sequence(*inner.arguments, 4);
    }
    return function->starts_with(kTensor) ? &sequence(*arguments, 4) : nullptr;
  }

  TensorInfo tensor(const Objects& arguments, const std::map<std::string, Stretch>& storages) const {
    if (arguments.size() > 6 && !arguments[6]->items.empty()) fail("is stored as its negative or conjugate");
    const Storage source = storage(*arguments[0]);
    const auto place = storages.find(source.key);
    if (place == storages.end()) fail(fmt::format("is in the storage {:?}, which is missing", source.key));
    TensorInfo found = {.dtype = std::string(source.type->dtype),
                        .shape = sizes(*arguments[2]),
                        .numel = 1,
                        .strides = sizes(*arguments[3])};
    if (found.shape.size() != found.strides.size()) fail("has more or fewer strides than dimensions");

    const std::int64_t first = source.first + size(*arguments[1]);
    std::int64_t last = first;
    bool contiguous = true;
    for (std::size_t i = found.shape.size(); i-- > 0;) {
      contiguous = contiguous && (found.shape[i] == 1 || found.strides[i] == found.numel);
      found.numel = product(found.numel, found.shape[i]);
      last += product(std::max<std::int64_t>(found.shape[i] - 1, 0), found.strides[i]);
    }
    if (found.numel > 0 && last >= place->second.bytes / source.type->bytes) {
      fail("reaches past the end of its storage");
    }
    found.offset = place->second.offset + (found.numel > 0 ? first * source.type->bytes : 0);
    if (contiguous || found.numel == 0) found.strides.clear();
    return found;
  }

 private:
  const Objects& sequence(const Object& object, std::size_t least) const {
    if (object.kind != Kind::kSequence || object.items.size() < least) fail("lacks part of its description");
    return object.items;
  }

  std::int64_t size(const Object& object) const {
    if (object.kind != Kind::kInteger || object.integer < 0 || object.integer > kMaxElements) {
      fail("has an impossible size, stride or offset");
    }
    return object.integer;
  }

  std::vector<std::int64_t> sizes(const Object& object) const {
    const Objects& items =
        sequence(object.kind == Kind::kCall ? *sequence(*object.arguments, 1)[0] : object, 0);
    if (items.size() > kMaxDimensions) fail(fmt::format("has more than {} dimensions", kMaxDimensions));
    std::vector<std::int64_t> result;
    result.reserve(items.size());
    for (const Object* item : items) result.push_back(size(*item));
    return result;
  }

  std::int64_t product(std::int64_t left, std::int64_t right) const {
    if (right != 0 && left > kMaxElements / right) fail("has an impossible shape");
    return left * right;
  }

  [[noreturn]] void fail(std::string_view reason) const {
    fail_damaged(file_, fmt::format("{} {}", subject_, reason));
  }

  const File& file_;
  std::string subject_;
};

/// The arguments that make each tensor of a state_dict, by name. Its other values are passed over.
std::map<std::string, const Objects*> find_tensors(const File& file, const Object& root) {
  Objects items;
  if (root.kind == Kind::kCall && root.text == kOrderedDictionary && !root.arguments->items.empty()) {
    // Python 2 passed a list of pairs to the constructor.
    for (const Object* pair : root.arguments->items[0]->items) {
      if (pair->items.size() == 2) items.insert(items.end(), pair->items.begin(), pair->items.end());
    }
  }
  if (root.kind == Kind::kDictionary || root.text == kOrderedDictionary) {
    items.insert(items.end(), root.items.begin(), root.items.end());
  }
  constexpr std::size_t kShown = 4;
  std::map<std::string, const Objects*> tensors;
  std::vector<std::string> others;
  for (std::size_t i = 0; i + 1 < items.size(); i += 2) {
    const std::string& name = items[i]->text;
    if (items[i]->kind != Kind::kText || name.size() > kLongestName) continue;
    if (const Objects* arguments = TensorReader(file, name).tensor_arguments(*items[i + 1])) {
      tensors[name] = arguments;
    } else if (others.size() < kShown) {
      others.push_back(name);
    }
  }
  if (tensors.empty()) {
    throw InputError("{} is not a dictionary from names to tensors{}; save the model's state_dict() alone",
                     file.path().string(),
                     others.empty() ? "" : fmt::format(", but has the keys {}", others));
  }
  return tensors;
}

std::map<std::string, TensorInfo> place_tensors(const File& file,
                                                const std::map<std::string, const Objects*>& tensors,
                                                const std::map<std::string, Stretch>& storages) {
  std::map<std::string, TensorInfo> placed;
  for (const auto& [name, arguments] : tensors)
    placed[name] = TensorReader(file, name).tensor(*arguments, storages);
  return placed;
}

[[noreturn]] void refuse_byte_order(const File& file) {
  throw InputError(
      "{} was written on a big-endian machine; load it with transformers and call save_pretrained",
      file.path().string());
}

/// An archive of NAME/data.pkl, and NAME/data/KEY for each storage.
std::map<std::string, TensorInfo> list_archive(const File& file) {
  std::map<std::string, Stretch> records;
  std::map<std::string, Stretch> storages;
  for (const auto& [path, stretch] : list_zip(file)) {
    const std::string name = path.substr(path.find('/') + 1);
    (name.starts_with("data/") ? storages[name.substr(5)] : records[name]) = stretch;
  }
  const auto open = [&](const Stretch& record) {
    return Cursor(file, record.offset, record.offset + record.bytes);
  };
  if (!records.contains("data.pkl")) {
    throw InputError("{} is a zip archive without data.pkl, so not one that torch.save wrote",
                     file.path().string());
  }
  if (records.contains("byteorder") && open(records["byteorder"]).text(3) == "big") refuse_byte_order(file);
  Cursor cursor = open(records["data.pkl"]);
  const Pickle pickle(cursor, is_allowed);
  return place_tensors(file, find_tensors(file, pickle.root()), storages);
}

/// Three pickles: a magic number, a version, and facts about the machine.
void check_preamble(Cursor& cursor) {
  constexpr std::int64_t kVersion = 1001;
  const Pickle magic(cursor, is_allowed);
  if (magic.root().kind != Kind::kOther || Pickle(cursor, is_allowed).root().integer != kVersion) {
    throw InputError("{} is a pickle, but not one that torch.save wrote", cursor.file().path().string());
  }
  const Pickle machine(cursor, is_allowed);
  const Objects& facts = machine.root().items;
  for (std::size_t i = 0; i + 1 < facts.size(); i += 2) {
    if (facts[i]->text == "little_endian" && facts[i + 1]->integer == 0) refuse_byte_order(cursor.file());
  }
}

/// The preamble, the state_dict, the storages' keys, and then each storage after its number of elements.
std::map<std::string, TensorInfo> list_stream(const File& file) {
  Cursor cursor(file, 0, file.size());
  check_preamble(cursor);
  const Pickle pickle(cursor, is_allowed);
  const std::map<std::string, const Objects*> tensors = find_tensors(file, pickle.root());
  std::map<std::string, Storage> declared;
  for (const Object& object : pickle.objects()) {
    if (object.kind != Kind::kPersistent) continue;
    const Storage storage = TensorReader(file, "").storage(object);
    declared[storage.key] = storage;
  }
  const Pickle keys(cursor, is_allowed);
  std::map<std::string, Stretch> storages;
  for (const Object* key : keys.root().items) {
    const auto storage = declared.find(key->text);
    if (storage == declared.end() || std::cmp_not_equal(cursor.number(8), storage->second.numel)) {
      fail_damaged(file, fmt::format("the storage at byte {} is not the one described", cursor.position()));
    }
    const Stretch stretch = {cursor.position(), storage->second.numel * storage->second.type->bytes};
    cursor.skip(stretch.bytes);
    storages[key->text] = stretch;
  }
  return place_tensors(file, tensors, storages);
}

}  // namespace

bool is_torch_file(std::string_view start) {
  return start.starts_with("PK\3\4") ||
         (start.size() > 1 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5);
}

std::map<std::string, TensorInfo> list_torch_file(const File& file) {
  return Cursor(file, 0, file.size()).text(2) == "PK" ? list_archive(file) : list_stream(file);
}

}  // namespace shardrun::weights
