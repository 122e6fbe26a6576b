#include "runtime/weights/pickle.h"

#include <unordered_map>
#include <utility>

namespace shardrun::weights {
namespace {

using Kind = Object::Kind;

// A tensor takes about 200 bytes and 40 operations, and is 12 objects, so these allow tens of thousands.
constexpr std::int64_t kMaxBytes = std::int64_t{1} << 26;
constexpr std::int64_t kMaxOperations = std::int64_t{1} << 22;
constexpr std::size_t kMaxObjects = std::size_t{1} << 20;
constexpr std::size_t kDeepest = 64;
constexpr std::size_t kLongestGlobal = 256;

/// By their names in Python's pickletools.
enum Opcode : unsigned char {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kBinBytes = 'B',
  kShortBinBytes = 'C',
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinPersId = 'Q',
  kReduce = 'R',
  kBinString = 'T',
  kShortBinString = 'U',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kNewObj = 0x81,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8a,
  kShortBinUnicode = 0x8c,
  kEmptySet = 0x8f,
  kAddItems = 0x90,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
};

class Machine {
 public:
  Machine(Cursor& cursor, bool (*allowed)(const std::string&), std::deque<Object>& objects)
      : cursor_(cursor), allowed_(allowed), objects_(objects), limit_(cursor.position() + kMaxBytes) {}

  const Object* run() {
    for (std::int64_t done = 0; done < kMaxOperations && cursor_.position() < limit_; ++done) {
      const auto opcode = static_cast<Opcode>(cursor_.number(1));
      if (opcode == kStop) return pop();
      execute(opcode);
    }
    refuse_size();
  }

 private:
  void execute(Opcode opcode) {
    switch (opcode) {
      case kNone:
        return push({});
      case kNewFalse:
      case kNewTrue:
        return push({Kind::kInteger, opcode == kNewTrue ? 1 : 0});
      case kBinInt1:
      case kBinInt2:
        return push({Kind::kInteger, static_cast<std::int64_t>(cursor_.number(opcode == kBinInt1 ? 1 : 2))});
      case kBinInt:
        return push_signed(4);
      case kLong1:
        return push_signed(static_cast<int>(cursor_.number(1)));
      case kBinFloat:
        return push_other(8);
      case kShortBinBytes:
      case kBinBytes:
        return push_other(cursor_.number(opcode == kBinBytes ? 4 : 1));
      case kShortBinString:
      case kShortBinUnicode:
        return push_text(cursor_.number(1));
      case kBinString:
      case kBinUnicode:
        return push_text(cursor_.number(4));
      case kEmptyTuple:
      case kEmptyList:
      case kEmptySet:
        return push({Kind::kSequence});
      case kEmptyDict:
        return push({Kind::kDictionary});
      case kGlobal: {
        const std::string module = line();
        return push_global(module, line());
      }
      case kTuple1:
      case kTuple2:
      case kTuple3:
        return push({.kind = Kind::kSequence, .items = pop_items(opcode - kTuple1 + 1)});
      case kTuple:
        return push({.kind = Kind::kSequence, .items = pop_to_mark()});
      case kAppend:
      case kSetItem:
        return extend(pop_items(opcode == kAppend ? 1 : 2));
      case kAppends:
      case kAddItems:
      case kSetItems:
        return extend(pop_to_mark());
      case kStackGlobal: {
        const std::vector<const Object*> parts = pop_items(2);
        return push_global(parts[0]->text, parts[1]->text);
      }
      case kReduce:
      case kNewObj: {
        const std::vector<const Object*> parts = pop_items(2);
        if (parts[0]->kind != Kind::kGlobal) fail("calls something that is no function");
        return push({.kind = Kind::kCall, .text = parts[0]->text, .arguments = parts[1]});
      }
      case kBinPersId:
        return push({.kind = Kind::kPersistent, .arguments = pop()});
      case kProto:
      case kFrame:
        return cursor_.skip(opcode == kProto ? 1 : 8);
      case kMark:
        if (marks_.size() == kDeepest) fail(fmt::format("is nested more than {} deep", kDeepest));
        return marks_.push_back(stack_.size());
      case kBuild:
        pop();  // An object's attributes.
        return;
      case kBinPut:
      case kLongBinPut:
      case kMemoize: {
        const std::uint64_t key =
            opcode == kMemoize ? memo_.size() : cursor_.number(opcode == kBinPut ? 1 : 4);
        memo_[key] = top();
        if (memo_.size() > kMaxObjects) refuse_size();
        return;
      }
      case kBinGet:
      case kLongBinGet: {
        const auto found = memo_.find(cursor_.number(opcode == kBinGet ? 1 : 4));
        if (found == memo_.end()) fail("refers to an object that it has not made");
        return stack_.push_back(found->second);
      }
      default:
        fail(fmt::format("has the operation {:#04x}, which torch.save does not write",
                         static_cast<int>(opcode)));
    }
  }

  void push(Object object) {
    if (objects_.size() == kMaxObjects) refuse_size();
    stack_.push_back(&objects_.emplace_back(std::move(object)));
  }

  void push_signed(int bytes) {
    if (bytes > 8) return push_other(bytes);
    const int unused = bytes == 0 ? 0 : 64 - 8 * bytes;
    push({Kind::kInteger, static_cast<std::int64_t>(cursor_.number(bytes) << unused) >> unused});
  }

  void push_other(std::uint64_t bytes) {
    cursor_.skip(bytes);
    push({Kind::kOther});
  }

  void push_text(std::uint64_t bytes) {
    if (std::cmp_greater(bytes, limit_ - cursor_.position())) refuse_size();
    push({.kind = Kind::kText, .text = cursor_.text(bytes)});
  }

  void push_global(const std::string& module, const std::string& name) {
    if (module.size() + name.size() > kLongestGlobal) fail("has a name that is too long");
    const std::string whole = module + "." + name;
    if (!allowed_(whole)) {
      throw InputError(
          "{} is more than plain weights: Python would load it by using {:?}. No code from such a file is "
          "run; if you trust it, load it with PyTorch and save its state_dict as safetensors",
          cursor_.file().path().string(), whole);
    }
    push({.kind = Kind::kGlobal, .text = whole});
  }

  std::string line() {
    std::string text;
    while (!text.ends_with('\n')) {
      if (text.size() > kLongestGlobal) fail("has a name that is too long");
      text += cursor_.text(1);
    }
    text.pop_back();
    return text;
  }

  Object* top() const {
    if (stack_.size() == (marks_.empty() ? 0 : marks_.back())) fail("takes more objects than it has made");
    return stack_.back();
  }

  const Object* pop() {
    const Object* object = top();
    stack_.pop_back();
    return object;
  }

  std::vector<const Object*> pop_items(std::size_t count) {
    std::vector<const Object*> items(count);
    while (count > 0) items[--count] = pop();
    return items;
  }

  std::vector<const Object*> pop_to_mark() {
    if (marks_.empty()) fail("ends a list that it has not begun");
    std::vector<const Object*> items = pop_items(stack_.size() - marks_.back());
    marks_.pop_back();
    return items;
  }

  void extend(const std::vector<const Object*>& items) {
    top()->items.insert(top()->items.end(), items.begin(), items.end());
  }

  [[noreturn]] void fail(std::string_view reason) const {
    fail_damaged(cursor_.file(), fmt::format("near byte {} its pickle {}", cursor_.position(), reason));
  }

  [[noreturn]] void refuse_size() const {
    throw InputError(
        "{} is damaged, or is more than plain weights: its pickle is longer than {} bytes, {} operations or "
        "{} objects",
        cursor_.file().path().string(), kMaxBytes, kMaxOperations, kMaxObjects);
  }

  Cursor& cursor_;
  bool (*allowed_)(const std::string&);
  std::deque<Object>& objects_;
  std::int64_t limit_;
  std::vector<Object*> stack_;
  std::vector<std::size_t> marks_;
  std::unordered_map<std::uint64_t, Object*> memo_;
};

}  // namespace

Pickle::Pickle(Cursor& cursor, bool (*allowed)(const std::string& global))
    : root_(Machine(cursor, allowed, objects_).run()) {}

}  // namespace shardrun::weights
