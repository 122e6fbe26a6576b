#include "runtime/data/tokenizer/added_tokens.h"

#include <algorithm>

#include "runtime/data/tokenizer/characters.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

bool stands_alone(std::string_view text, std::size_t begin, std::size_t end) {
  return (begin == 0 || !is_word_character(previous_character(text, begin))) &&
         (end == text.size() || !is_word_character(next_character(text, end)));
}

}  // namespace

void AddedTokens::add(Entry entry) {
  if (entry.text.empty()) return;
  std::vector<Entry>& peers = entries_[static_cast<unsigned char>(entry.text[0])];
  const auto shorter = [&](const Entry& peer) { return peer.text.size() < entry.text.size(); };
  const auto position = std::ranges::find_if(peers, shorter);
  peers.insert(position, std::move(entry));
}

void AddedTokens::split(std::string_view text, bool at_start, std::vector<std::int32_t>& ids,
                        const Emit& emit) const {
  std::size_t done = 0;
  for (std::size_t at = 0; at < text.size();) {
    const std::size_t begin = at;
    const std::vector<Entry>& peers = entries_[static_cast<unsigned char>(text[at])];
    const auto entry = std::ranges::find_if(
        peers, [&](const Entry& peer) { return text.substr(at).starts_with(peer.text); });
    at += entry != peers.end() ? entry->text.size() : 1;
    if (entry == peers.end() || (entry->single_word && !stands_alone(text, begin, at))) continue;
    std::string_view before = begin > done ? text.substr(done, begin - done) : "";
    if (entry->strip_left) before = trim_end(before);
    if (!before.empty()) emit(before, at_start && done == 0);
    ids.push_back(entry->id);
    done = entry->strip_right ? text.size() - trim_start(text.substr(at)).size() : at;
  }
  if (done < text.size()) emit(text.substr(done), at_start && done == 0);
}

}  // namespace shardrun::data
