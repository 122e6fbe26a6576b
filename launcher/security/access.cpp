#include "launcher/security/access.h"

#include <algorithm>
#include <array>

namespace shardrun::launcher {
namespace {

constexpr auto kHealthMethods =
    std::to_array<std::string_view>({"/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"});
constexpr auto kStatusMethods =
    std::to_array<std::string_view>({"/shardrun.v1.Job/GetStatus", "/shardrun.v1.Job/Watch",
                                     "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
                                     "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"});
constexpr std::string_view kJoinMethod = "/shardrun.v1.Agents/Attend";

}  // namespace

Bearer identify(std::string_view authorization, const Credentials& credentials) {
  const std::string scheme = protocol::bearer("");
  if (!authorization.starts_with(scheme)) return Bearer::kStranger;
  const std::string_view token = authorization.substr(scheme.size());
  if (is_same_secret(token, credentials.token)) return Bearer::kOwner;
  if (is_same_secret(token, credentials.read_token)) return Bearer::kReader;
  return is_same_secret(token, credentials.join_token) ? Bearer::kJoiner : Bearer::kStranger;
}

bool may_call(Bearer bearer, std::string_view method) {
  if (bearer == Bearer::kOwner || std::ranges::count(kHealthMethods, method) > 0) return true;
  if (bearer == Bearer::kReader) return std::ranges::count(kStatusMethods, method) > 0;
  return bearer == Bearer::kJoiner && method == kJoinMethod;
}

}  // namespace shardrun::launcher
