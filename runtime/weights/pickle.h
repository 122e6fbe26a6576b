#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "runtime/weights/cursor.h"

namespace shardrun::weights {

/// One object of a pickle. Objects may refer to each other in circles.
struct Object {
  enum class Kind {
    kNone,
    /// An integer or a boolean.
    kInteger,
    kText,
    /// A tuple, list or set.
    kSequence,
    /// Its items are each key and then its value.
    kDictionary,
    /// A class or function, whose whole name is `text`.
    kGlobal,
    /// What Python would get by calling the global `text`. Items may have been added to it afterwards.
    kCall,
    /// Something kept outside the pickle, which `arguments` identifies.
    kPersistent,
    /// A number or bytes that weights have no use for.
    kOther,
  };

  Kind kind = Kind::kNone;
  std::int64_t integer = 0;
  std::string text;
  const Object* arguments = nullptr;
  std::vector<const Object*> items;
};

/// A pickle of protocol 2 to 5, read as data: it notes the calls that Python would make, and makes none.
class Pickle {
 public:
  /// Leaves the cursor after the pickle. Throws InputError for one that is damaged, too large or too deeply
  /// nested, or that names a global which `allowed` rejects.
  Pickle(Cursor& cursor, bool (*allowed)(const std::string& global));
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const Object& root() const { return *root_; }
  const std::deque<Object>& objects() const { return objects_; }

 private:
  std::deque<Object> objects_;
  const Object* root_ = nullptr;
};

}  // namespace shardrun::weights
