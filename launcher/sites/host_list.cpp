#include "launcher/sites/host_list.h"

#include <cstdint>

#include "launcher/sites/numbers.h"
#include "runtime/base/error.h"
#include "runtime/config/keys.h"

namespace shardrun::launcher {
namespace {

constexpr std::size_t kMaxNameLength = 255;

using Names = std::vector<std::string>;

void check_size(std::size_t hosts) {
  if (hosts > kMaxHosts) throw InputError("it has more than {} hosts", kMaxHosts);
}

/// What stands between two brackets.
Names expand_ranges(std::string_view ranges) {
  Names numbers;
  for (const std::string& range : config::split(ranges, ",")) {
    const std::size_t dash = range.find('-');
    const std::string first = range.substr(0, dash);
    const std::optional<int> low = parse_count(first);
    const std::optional<int> high = dash == std::string::npos ? low : parse_count(range.substr(dash + 1));
    if (!low || !high || *high < *low || first.size() > kMaxNameLength) {
      throw InputError("'{:.40}' is neither a number nor an ascending range", range);
    }
    check_size(numbers.size() + (*high - *low) + 1);
    for (std::int64_t number = *low; number <= *high; ++number) {
      numbers.push_back(fmt::format("{:0{}}", number, first.size()));
    }
  }
  if (numbers.empty()) throw InputError("a bracket is empty");
  return numbers;
}

Names multiply(const Names& beginnings, const Names& ends) {
  check_size(beginnings.size() * ends.size());
  Names names;
  for (const std::string& beginning : beginnings) {
    for (const std::string& end : ends) {
      if (beginning.size() + end.size() > kMaxNameLength) {
        throw InputError("a name is longer than {} characters", kMaxNameLength);
      }
      names.push_back(beginning + end);
    }
  }
  return names;
}

/// Expands the first item, and removes it from `rest`.
Names take_item(std::string_view& rest) {
  Names names = {""};
  while (true) {
    const std::string_view text = rest.substr(0, rest.find_first_of("[], \t\n"));
    names = multiply(names, {std::string(text)});
    rest.remove_prefix(text.size());
    if (rest.starts_with(']')) throw InputError("a bracket is closed that was not opened");
    if (!rest.starts_with('[')) return names;
    const std::size_t close = rest.find(']');
    if (close == std::string_view::npos) throw InputError("a bracket is not closed");
    names = multiply(names, expand_ranges(rest.substr(1, close - 1)));
    rest.remove_prefix(close + 1);
  }
}

}  // namespace

std::vector<std::string> expand_host_list(std::string_view list, std::string_view name) {
  try {
    Names hosts;
    std::string_view rest = list;
    for (std::size_t start = 0; (start = rest.find_first_not_of(", \t\n")) != std::string_view::npos;) {
      rest.remove_prefix(start);
      const Names more = take_item(rest);
      check_size(hosts.size() + more.size());
      hosts.insert(hosts.end(), more.begin(), more.end());
    }
    if (hosts.empty()) throw InputError("it has no host");
    return hosts;
  } catch (const InputError& error) {
    throw InputError("{} is '{:.200}', which is not a host list: {}", name, list, error.what());
  }
}

std::vector<int> expand_counts(std::string_view list, std::string_view name) {
  std::vector<int> counts;
  for (const std::string& item : config::split(list, ",")) {
    const std::size_t open = item.ends_with(')') ? item.find("(x") : std::string::npos;
    const std::optional<int> count = parse_count(item.substr(0, open));
    const std::optional<int> repeats =
        open == std::string::npos ? 1 : parse_count(item.substr(open + 2, item.size() - open - 3));
    if (!count || !repeats || counts.size() + *repeats > kMaxHosts) {
      throw InputError("{} is '{:.200}', which is not a list such as 4(x2),1 for at most {} hosts", name,
                       list, kMaxHosts);
    }
    counts.insert(counts.end(), *repeats, *count);
  }
  return counts;
}

}  // namespace shardrun::launcher
