#include <algorithm>

#include "runtime/models/architecture.h"

namespace shardrun::models {

// CMakeLists.txt defines the macro as these functions' names, with commas between them.
using Family = std::vector<Architecture>();
Family SHARDRUN_FAMILIES;

const std::vector<Architecture>& architectures() {
  static const std::vector<Architecture> all = [] {
    std::vector<Architecture> found;
    for (Family* family : {SHARDRUN_FAMILIES}) std::ranges::move(family(), std::back_inserter(found));
    std::ranges::sort(found, {}, &Architecture::model_type);
    return found;
  }();
  return all;
}

}  // namespace shardrun::models
