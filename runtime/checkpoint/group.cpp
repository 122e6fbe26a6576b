#include "runtime/checkpoint/group.h"

#include <algorithm>
#include <exception>
#include <random>
#include <utility>
#include <vector>

#include "runtime/base/error.h"

namespace shardrun::checkpoint {
namespace {

constexpr char kBadInput = 'i';
constexpr char kOtherFailure = 'e';

std::string random_token() { return fmt::format("{:08x}", std::random_device()()); }

}  // namespace

Group::Group() : token_(random_token()) {}

Group::Group(int rank, int world_size, KeyValueStore& store, Sum sum)
    : rank_(rank), world_size_(world_size), store_(&store), sum_(std::move(sum)) {
  token_ = *first(rank == 0 ? std::optional(random_token()) : std::nullopt);
}

std::int64_t Group::sum(std::int64_t value) {
  if (world_size_ > 1) sum_({&value, 1});
  return value;
}

std::string Group::key(std::int64_t rank) const {
  return fmt::format("checkpoint/{}/text/{}/{}", token_, exchanges_, rank);
}

std::vector<std::int64_t> Group::exchange(const std::optional<std::string>& text) {
  ++exchanges_;
  std::vector<std::int64_t> has_text(world_size_);
  if (text) {
    store_->set(key(rank_), *text);
    has_text[rank_] = 1;
  }
  // Ranks wait in the sum, not in the store, so that a hung one shows as behind in collectives.
  sum_(has_text);
  // By now every rank has read what it needed of the exchange before.
  if (!last_key_.empty()) store_->erase(last_key_);
  last_key_ = text ? key(rank_) : "";
  return has_text;
}

std::optional<std::string> Group::first(const std::optional<std::string>& text) {
  if (world_size_ == 1) return text;
  const std::vector<std::int64_t> has_text = exchange(text);
  const auto lowest = std::ranges::find(has_text, 1);
  if (lowest == has_text.end()) return std::nullopt;
  return store_->get(key(lowest - has_text.begin()));
}

std::vector<std::string> Group::gather(const std::string& text) {
  if (world_size_ > 1) exchange(rank_ == 0 ? std::nullopt : std::optional(text));
  if (rank_ != 0) return {};
  std::vector<std::string> texts{text};
  for (int rank = 1; rank < world_size_; ++rank) texts.push_back(store_->get(key(rank)));
  return texts;
}

void Group::on_all(const std::function<void()>& work) {
  std::exception_ptr own;
  std::optional<std::string> failure;
  try {
    work();
  } catch (const InputError& error) {
    own = std::current_exception();
    failure = fmt::format("{}{}", kBadInput, error.what());
  } catch (const std::exception& error) {
    own = std::current_exception();
    failure = fmt::format("{}rank {} failed: {}", kOtherFailure, rank_, error.what());
  }
  failure = first(failure);
  if (own) std::rethrow_exception(own);
  if (!failure) return;
  if (failure->front() == kBadInput) throw InputError("{}", failure->substr(1));
  throw PeerError("{}", failure->substr(1));
}

void Group::on_rank_zero(const std::function<void()>& work) {
  on_all([&] {
    if (rank_ == 0) work();
  });
}

}  // namespace shardrun::checkpoint
