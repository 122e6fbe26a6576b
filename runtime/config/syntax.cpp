#include "runtime/config/syntax.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

#include <nlohmann/json.hpp>

#include "runtime/base/encoding.h"
#include "runtime/base/error.h"
#include "runtime/base/files.h"
#include "runtime/base/numbers.h"
#include "runtime/base/text.h"

namespace shardrun::config {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

class Parser {
 public:
  Parser(std::string_view text, const std::string& name) : text_(text), name_(name) {}

  Json parse() {
    take(kByteOrderMark);
    skip_blanks();
    if (at_end()) throw InputError("{} is empty; it should hold a JSON object", name_);
    if (peek() == '[') fail("found a list, but the settings should be one object, in { }");
    Json root = take("{") ? object(1, true) : object(1, false);
    skip_blanks();
    if (!at_end()) fail("found more text after the closing }");
    return root;
  }

 private:
  bool at_end() const { return position_ >= text_.size(); }
  char peek() const { return at_end() ? '\n' : text_[position_]; }
  std::string_view rest() const { return text_.substr(position_); }
  std::string_view rest_of_line() const { return rest().substr(0, rest().find_first_of("\r\n")); }

  bool take(std::string_view word) {
    if (!rest().starts_with(word)) return false;
    position_ += word.size();
    return true;
  }

  [[noreturn]] void fail(std::string_view problem) const {
    const auto line = 1 + std::ranges::count(text_.substr(0, position_), '\n');
    throw InputError("{}, line {}: {}", name_, line, problem);
  }

  [[noreturn]] void fail_expecting(std::string_view wanted) const {
    if (at_end()) fail(fmt::format("expected {}, but the text ends", wanted));
    fail(fmt::format("expected {}, but found `{}`", wanted, rest_of_line().substr(0, 40)));
  }

  void skip_blanks() {
    while (!at_end()) {
      if (take("#") || take("//")) {
        position_ += rest_of_line().size();
      } else if (take("/*")) {
        const std::size_t end = rest().find("*/");
        if (end == std::string_view::npos) fail("a /* comment is never closed");
        position_ += end + 2;
      } else if (!take(" ") && !take("\t") && !take("\n") && !take("\r") && !take(kNoBreakSpace)) {
        return;
      }
    }
  }

  /// Moves to the next item; false after the closing bracket, or at the end if `closer` is empty.
  bool next_item(std::string_view closer, bool first) {
    const std::size_t start = position_;
    skip_blanks();
    const bool on_new_line =
        text_.substr(start, position_ - start).find_first_of("\r\n") != std::string_view::npos;
    const bool divided = first || take(",") || on_new_line;
    skip_blanks();
    if (closer.empty() ? at_end() : take(closer)) return false;
    if (at_end()) fail_expecting(closer);
    if (!divided) fail_expecting("a comma");
    return true;
  }

  Json object(int depth, bool braced) {
    Json members = Json::object();
    while (next_item(braced ? "}" : "", members.empty())) {
      const std::string name = key();
      if (members.contains(name)) fail(fmt::format("the key \"{}\" appears twice; keep one", name));
      skip_blanks();
      if (!take(":")) fail_expecting(fmt::format("a colon after \"{}\"", name.substr(0, 60)));
      members[name] = value(depth);
    }
    return members;
  }

  Json array(int depth) {
    Json items = Json::array();
    while (next_item("]", items.empty())) items.push_back(value(depth));
    return items;
  }

  Json value(int depth) {
    if (depth >= kMaxDepth) fail(fmt::format("values are nested more than {} deep", kMaxDepth));
    skip_blanks();
    if (take("{")) return object(depth + 1, true);
    if (take("[")) return array(depth + 1);
    if (peek() == '"' || peek() == '\'') return quoted();
    if (at_end() || std::string_view(",:}]").find(peek()) != std::string_view::npos) {
      fail_expecting("a value");
    }
    return bare_value();
  }

  std::string key() {
    if (peek() == '"' || peek() == '\'') return quoted();
    const std::string_view name = rest().substr(0, rest().find_first_of(",:[]{} \t\r\n"));
    if (name.empty()) fail_expecting("a key");
    return bare_text(name);
  }

  std::string quoted() {
    if (take("'''")) {
      const std::size_t end = rest().find("'''");
      if (end == std::string_view::npos) fail("a ''' quote is never closed");
      std::string text(rest().substr(0, end));
      position_ += end + 3;
      return text;
    }
    const char quote = text_[position_++];
    std::string literal = "\"";
    for (; peek() != quote; ++position_) {
      if (peek() == '\n') fail("a quote is not closed on its line");
      const bool escaped = take("\\");
      if (escaped ? peek() != '\'' : peek() == '"') literal += '\\';
      if (at_end()) fail("a quote is not closed on its line");
      literal += peek() == '\t' ? "\\t" : std::string(1, peek());
    }
    ++position_;
    const Json text = Json::parse(literal + '"', nullptr, false);
    if (!text.is_string()) {
      fail(
          "quoted text has a bad escape or is not UTF-8; write a backslash as \\\\, and save the file as "
          "UTF-8");
    }
    return text.get<std::string>();
  }

  std::string bare_text(std::string_view text) {
    if (text.starts_with("“") || text.starts_with("‘") || text.starts_with("„")) {
      fail("found typographic quotes; use plain ones (\")");
    }
    position_ += text.size();
    return std::string(text);
  }

  Json bare_value() {
    const std::string_view word = trimmed(rest().substr(0, word_length()));
    if (std::optional<Json> known = literal(word)) {
      position_ += word.size();
      return *known;
    }
    // Hjson would take the rest of the line as text, with any comma or comment on it.
    const std::string_view line = trimmed(rest_of_line());
    if (line.find_last_of(",]}") == line.size() - 1 || line.find(" #") != std::string_view::npos ||
        line.find(" //") != std::string_view::npos || line.find(" /*") != std::string_view::npos ||
        line.find("\":") != std::string_view::npos) {
      bare_text(word);
      fail(fmt::format("`{}` is not a finite number, true, false or null; put text in quotes",
                       word.substr(0, 60)));
    }
    return bare_text(line);
  }

  std::size_t word_length() const {
    const std::string_view word = rest().substr(0, rest().find_first_of(",]}#\r\n"));
    return std::min({word.size(), word.find("//"), word.find("/*")});
  }

  /// Python's spellings too, which can mean nothing else.
  static std::optional<Json> literal(std::string_view word) {
    if (word == "true" || word == "True") return Json(true);
    if (word == "false" || word == "False") return Json(false);
    if (word == "null" || word == "None") return std::make_optional<Json>();
    // The Trainer writes it for steps_per_print. As text, a key that needs a number refuses it by name.
    if (word == "Infinity") return Json(word);
    if (const std::optional<double> number = parse_number(word)) return Json(*number);
    return std::nullopt;
  }

  std::string_view text_;
  const std::string& name_;
  std::size_t position_ = 0;
};

}  // namespace

Json parse_json(std::string_view text, const std::string& name) { return Parser(text, name).parse(); }

std::string read_settings_file(const std::filesystem::path& path) {
  std::string text = read_file(path, kMaxFileBytes);
  if (const Encoding encoding = take_encoding(text).value_or(Encoding::kUtf8); encoding != Encoding::kUtf8) {
    const std::string bytes = std::exchange(text, "");
    if (append_as_utf8(encoding, bytes, text) < bytes.size()) {
      throw InputError("{}, line {}: the text is not valid UTF-16; save the file as UTF-8", path.string(),
                       1 + std::ranges::count(text, '\n'));
    }
  }
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  std::erase(text, '\r');
  if (text.starts_with("```"))
    throw InputError("{} begins with a Markdown fence; remove the lines with ```", path.string());
  return text;
}

std::optional<double> parse_number(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  const auto number = to_number<double>(text);
  return number && std::isfinite(*number) ? number : std::nullopt;
}

std::optional<bool> parse_boolean(std::string_view text) {
  const auto is_one_of = [word = lower_case(text)](std::initializer_list<std::string_view> words) {
    return std::ranges::find(words, word) != words.end();
  };
  if (is_one_of({"true", "yes", "on", "t", "y", "1"})) return true;
  return is_one_of({"false", "no", "off", "f", "n", "0"}) ? std::optional(false) : std::nullopt;
}

}  // namespace shardrun::config
