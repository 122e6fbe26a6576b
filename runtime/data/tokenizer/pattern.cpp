#include "runtime/data/tokenizer/pattern.h"

#include <array>
#include <memory>

#include <nlohmann/json.hpp>
#include <pcre2.h>

#include "runtime/base/error.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

std::string describe(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

/// PCRE2's \s also matches U+180E, which Unicode no longer counts as a space.
std::string with_unicode_spaces(std::string_view expression) {
  std::string result;
  for (std::size_t at = 0; at < expression.size();) {
    const std::string_view item = expression.substr(at, expression[at] == '\\' ? 2 : 1);
    result += item == "\\s" ? "\\p{White_Space}" : item == "\\S" ? "\\P{White_Space}" : item;
    at += item.size();
  }
  return result;
}

}  // namespace

Pattern regex_pattern(std::string_view expression) {
  const std::string source = with_unicode_spaces(expression);
  int failure = 0;
  PCRE2_SIZE position = 0;
  const std::shared_ptr<pcre2_code> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                    PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &failure, &position,
                    nullptr),
      pcre2_code_free);
  if (!code) throw InputError("the pattern {} is not supported: {}", expression, describe(failure));
  // Where there is no JIT, matching falls back on the interpreter.
  pcre2_jit_compile(code.get(), PCRE2_JIT_COMPLETE);

  return [code](std::string_view text, std::size_t from) -> std::optional<Match> {
    // Threads share the compiled pattern, but not the place for its result.
    thread_local const std::shared_ptr<pcre2_match_data> match(pcre2_match_data_create(1, nullptr),
                                                               pcre2_match_data_free);
    const auto run = [&](std::uint32_t options) {
      return pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                         PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY | options, match.get(), nullptr);
    };
    int result = run(0);
    if (result == PCRE2_ERROR_JIT_STACKLIMIT) result = run(PCRE2_NO_JIT);
    if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
    if (result < 0)
      throw InputError("cannot tokenise {:?}: {}", excerpt(text.substr(from)), describe(result));
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
    return Match{bounds[0], bounds[1]};
  };
}

Pattern character_pattern(bool (*matches)(char32_t)) {
  return [matches](std::string_view text, std::size_t at) -> std::optional<Match> {
    while (at < text.size()) {
      const std::size_t begin = at;
      if (matches(next_character(text, at))) return Match{begin, at};
    }
    return std::nullopt;
  };
}

Pattern make_pattern(const nlohmann::json& spec) {
  if (spec.contains("Regex")) return regex_pattern(spec.at("Regex").get<std::string>());
  return [literal = spec.at("String").get<std::string>()](std::string_view text,
                                                          std::size_t from) -> std::optional<Match> {
    const std::size_t begin = text.find(literal, from);
    if (literal.empty() || begin == std::string_view::npos) return std::nullopt;
    return Match{begin, begin + literal.size()};
  };
}

}  // namespace shardrun::data
