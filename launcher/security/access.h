#pragma once

#include <string_view>

#include "launcher/security/credentials.h"

namespace shardrun::launcher {

/// Which of the server's tokens a call carries: none, the read token, the join token, or the owner's token.
enum class Bearer { kStranger, kReader, kJoiner, kOwner };

/// `authorization` is the value of that metadata, or empty.
Bearer identify(std::string_view authorization, const Credentials& credentials);

/// `method` is "/package.Service/Method". One that is not known here is for the owner alone.
bool may_call(Bearer bearer, std::string_view method);

}  // namespace shardrun::launcher
