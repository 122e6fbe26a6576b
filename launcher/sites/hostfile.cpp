#include "launcher/sites/hostfile.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <numeric>
#include <set>
#include <sstream>

#include <boost/algorithm/string/replace.hpp>

#include "launcher/sites/host_list.h"
#include "launcher/sites/numbers.h"
#include "runtime/base/error.h"
#include "runtime/base/text.h"
#include "runtime/config/keys.h"
#include "runtime/config/syntax.h"

namespace shardrun::launcher {
namespace {

constexpr int kMaxSlots = 4096;
constexpr std::size_t kMaxSlotsInAll = 1 << 20;

/// A name that begins with a dash would be an option to ssh.
bool is_host_name(std::string_view name) {
  return !name.starts_with('-') && std::ranges::all_of(name, [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("._-:@%").find(letter) != std::string_view::npos;
  });
}

/// Unset for a blank line or a comment.
std::optional<Host> parse_line(const std::string& line) {
  // Text that was copied from a web page can have no-break spaces.
  const std::string text = boost::replace_all_copy(line.substr(0, line.find('#')), "\u00a0", " ");
  const std::vector<std::string> words = config::split(text, " \t=");
  if (words.empty()) return std::nullopt;
  if (!is_host_name(words[0])) throw InputError("{:?} is not a host's name", words[0].substr(0, 80));
  const std::optional<int> slots =
      words.size() >= 3 && lower_case(words[1]) == "slots" ? parse_count(words[2]) : std::nullopt;
  if (!slots)
    throw InputError("expected HOST slots=N, as in `node1 slots=8`, but found {:?}", line.substr(0, 80));
  if (*slots > kMaxSlots)
    throw InputError("{} has {} slots, and the most is {}", words[0], *slots, kMaxSlots);
  // Text after the count is ignored, as in DeepSpeed, but a second host there would be lost.
  if (std::ranges::count(words, "slots") > 1) throw InputError("each host needs a line of its own");
  return Host{words[0], first_slots(*slots)};
}

const Host& find_host(const std::vector<Host>& hosts, std::string_view name, std::string_view flag) {
  const auto found = std::ranges::find(hosts, name, &Host::name);
  if (found != hosts.end()) return *found;
  std::vector<std::string> names(hosts.size());
  std::ranges::transform(hosts, names.begin(), &Host::name);
  const auto meant = close_match(name, names);
  throw InputError("{} names '{}', which is not among the job's hosts; {}", flag, name,
                   meant ? fmt::format("did you mean '{}'?", *meant)
                         : fmt::format("the first of them is '{}'", names.front()));
}

/// The filter's items. A host's name may itself hold an @, after its user.
std::vector<std::string> filter_items(const std::string& filter, const std::vector<Host>& hosts) {
  std::vector<std::string> items;
  for (const std::string& piece : config::split(filter, "@")) {
    const bool follows_user =
        !items.empty() &&
        std::ranges::count(hosts, items.back() + '@' + piece.substr(0, piece.find(':')), &Host::name) > 0;
    if (follows_user) {
      items.back() += '@' + piece;
    } else {
      items.push_back(piece);
    }
  }
  return items;
}

/// The slots that a filter names, by host.
std::map<std::string, std::set<int>> parse_filter(const std::string& filter, std::string_view flag,
                                                  const std::vector<Host>& hosts) {
  std::map<std::string, std::set<int>> named;
  for (const std::string& item : filter_items(filter, hosts)) {
    const bool whole = std::ranges::count(hosts, item, &Host::name) > 0;
    const std::size_t colon = whole ? std::string::npos : item.rfind(':');
    const std::string name = item.substr(0, colon);
    const Host& host = find_host(hosts, name, flag);
    if (whole) {
      named[host.name].insert(host.slots.begin(), host.slots.end());
      continue;
    }
    const std::vector<std::string> words = config::split(item.substr(colon + 1), ",");
    if (words.empty()) throw InputError("{} has no slot after '{}'", flag, item);
    for (const std::string& word : words) {
      const std::optional<int> slot = parse_count(word);
      if (!slot) throw InputError("{} has '{}' as a slot; list numbers, as in {}:0,1", flag, word, host.name);
      if (!std::ranges::binary_search(host.slots, *slot)) {
        throw InputError("{} names slot {} of {}, which has {} slots, numbered from 0", flag, *slot,
                         host.name, host.slots.size());
      }
      named[host.name].insert(*slot);
    }
  }
  return named;
}

void apply_filter(std::vector<Host>& hosts, const HostFilter& filter) {
  const bool includes = !filter.include.empty();
  if (includes && !filter.exclude.empty()) throw InputError("give either --include or --exclude, not both");
  auto named = includes ? parse_filter(filter.include, "--include", hosts)
                        : parse_filter(filter.exclude, "--exclude", hosts);
  for (Host& host : hosts) {
    std::erase_if(host.slots, [&](int slot) { return named[host.name].contains(slot) != includes; });
  }
  std::erase_if(hosts, [](const Host& host) { return host.slots.empty(); });
  if (hosts.empty()) throw InputError("no host has a slot left for the job");
}

}  // namespace

std::vector<int> first_slots(int count) {
  std::vector<int> slots(count);
  std::iota(slots.begin(), slots.end(), 0);
  return slots;
}

std::vector<Host> read_hostfile(const std::filesystem::path& path) {
  std::vector<Host> hosts;
  std::map<std::string, int> first_lines;
  std::istringstream lines(config::read_settings_file(path));
  int number = 0;
  std::size_t slots = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    try {
      std::optional<Host> host = parse_line(line);
      if (!host) continue;
      if (const auto [first, fresh] = first_lines.emplace(lower_case(host->name), number); !fresh) {
        throw InputError("{} is already on line {}", host->name, first->second);
      }
      if (hosts.size() == kMaxHosts) throw InputError("a job takes at most {} hosts", kMaxHosts);
      slots += host->slots.size();
      if (slots > kMaxSlotsInAll) throw InputError("a job takes at most {} slots", kMaxSlotsInAll);
      hosts.push_back(std::move(*host));
    } catch (const InputError& error) {
      throw InputError("{}, line {}: {}", path.string(), number, error.what());
    }
  }
  if (hosts.empty()) throw InputError("{} names no host; write lines such as `node1 slots=8`", path.string());
  return hosts;
}

std::vector<Host> select_hosts(std::vector<Host> hosts, const HostFilter& filter) {
  apply_filter(hosts, filter);
  if (filter.least_hosts > std::ssize(hosts)) {
    throw InputError("the job needs {} nodes, but the hostfile leaves it only {}", filter.least_hosts,
                     hosts.size());
  }
  if (filter.most_hosts && *filter.most_hosts < std::ssize(hosts)) hosts.resize(*filter.most_hosts);
  if (!filter.slots) return hosts;
  for (Host& host : hosts) {
    if (*filter.slots > std::ssize(host.slots)) {
      throw InputError(
          "nproc_per_node is {}, but {} has slots for only {}; add slots, or use --nproc_per_node auto",
          *filter.slots, host.name, host.slots.size());
    }
    host.slots.resize(*filter.slots);
  }
  return hosts;
}

}  // namespace shardrun::launcher
