#include <algorithm>
#include <utility>

#include "runtime/models/blocks.h"
#include "runtime/models/lora_modules.h"

namespace shardrun::models {

ParameterId Blueprint::add(Entry entry) {
  entry.origin.in_body = in_body_;
  const auto is_saved = [&](const std::string& name) { return lora_->saves(parent_of(name)); };
  entry.frozen = lora_ && !adapted_module(entry.parameter.name) && !is_saved(entry.parameter.name) &&
                 std::ranges::none_of(entry.origin.tied_names, is_saved);
  entries_.push_back(std::move(entry));
  return entries_.size() - 1;
}

}  // namespace shardrun::models
