#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace shardrun::fuzz {

/// Gives any bytes to a parser. It may throw InputError; anything else is a fault.
using Target = std::function<void(std::string_view bytes)>;

/// By name, which is also that of the target's folder in seeds/.
const std::map<std::string, Target>& targets();

}  // namespace shardrun::fuzz
