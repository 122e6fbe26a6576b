#pragma once

#include <string_view>

#include "launcher/security/credentials.h"

namespace shardrun::launcher {

/// Each includes those before it.
enum class Access { kHealth, kStatus, kAll };

/// `method` is "/package.Service/Method". One that is not known needs kAll.
Access access_needed(std::string_view method);

/// `authorization` is the value of that metadata, or empty.
Access access_granted(std::string_view authorization, const Credentials& credentials);

}  // namespace shardrun::launcher
