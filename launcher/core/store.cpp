#include "launcher/core/store.h"

#include <utility>

#include <fmt/format.h>

#include "runtime/base/numbers.h"

namespace shardrun::launcher {
namespace {

using Code = StoreReply::Code;
using Operation = StoreRequest::Operation;

// Charged for each entry, so that many empty ones reach the limit too.
constexpr std::size_t kEntryOverheadBytes = 128;

StoreReply over_limit(std::string_view what, std::size_t found, std::size_t limit) {
  return {.code = Code::kOverLimit,
          .problem = fmt::format("{} is {}, over the limit of {}", what, found, limit)};
}

StoreReply wrong_generation() {
  return {.code = Code::kWrongGeneration, .problem = "the generation has ended"};
}

}  // namespace

void Store::access(const StoreRequest& request, Answer answer) {
  if (request.generation != generation_) {
    answer(wrong_generation());
  } else if (request.key.size() > limits_.key_bytes) {
    answer(over_limit("the key's size in bytes", request.key.size(), limits_.key_bytes));
  } else if (request.operation != Operation::kGet || values_.contains(request.key)) {
    answer(apply(request));
  } else if (waiters_.size() >= limits_.waiters) {
    answer(over_limit("the number of waiting calls", waiters_.size() + 1, limits_.waiters));
  } else {
    waiters_.emplace(request.key, std::move(answer));
  }
}

void Store::reset(std::optional<int> generation) {
  generation_ = generation;
  values_.clear();
  bytes_ = 0;
  for (const auto& [key, answer] : std::exchange(waiters_, {})) answer(wrong_generation());
}

StoreReply Store::apply(const StoreRequest& request) {
  switch (request.operation) {
    case Operation::kTryGet:
    case Operation::kGet:
      return {.value = find(request.key)};
    case Operation::kSet:
      return set(request.key, request.value);
    case Operation::kAdd:
      return add(request.key, request.amount);
    case Operation::kErase:
      bytes_ -= bytes_held_by(request.key);
      return {.value = values_.erase(request.key) > 0 ? std::optional("") : std::nullopt};
  }
  return {.code = Code::kInvalid, .problem = "unknown operation"};
}

StoreReply Store::set(const std::string& key, const std::string& value) {
  if (value.size() > limits_.value_bytes) {
    return over_limit("the value's size in bytes", value.size(), limits_.value_bytes);
  }
  const std::size_t total = bytes_ - bytes_held_by(key) + kEntryOverheadBytes + key.size() + value.size();
  if (total > limits_.total_bytes) return over_limit("the store's size in bytes", total, limits_.total_bytes);
  bytes_ = total;
  values_[key] = value;
  while (const auto waiter = waiters_.extract(key)) waiter.mapped()({.value = value});
  return {};
}

StoreReply Store::add(const std::string& key, std::int64_t amount) {
  const auto counter = to_number<std::int64_t>(find(key).value_or("0"));
  std::int64_t sum = 0;
  if (!counter || __builtin_add_overflow(*counter, amount, &sum)) {
    return {.code = Code::kInvalid, .problem = "its value is not a counter that can take the amount"};
  }
  const StoreReply stored = set(key, std::to_string(sum));
  return stored.code == Code::kOk ? StoreReply{.value = std::to_string(sum)} : stored;
}

std::optional<std::string> Store::find(const std::string& key) const {
  const auto found = values_.find(key);
  return found == values_.end() ? std::nullopt : std::optional(found->second);
}

std::size_t Store::bytes_held_by(const std::string& key) const {
  const auto found = values_.find(key);
  return found == values_.end() ? 0 : kEntryOverheadBytes + key.size() + found->second.size();
}

}  // namespace shardrun::launcher
