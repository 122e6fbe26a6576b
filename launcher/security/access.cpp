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

}  // namespace

Access access_needed(std::string_view method) {
  if (std::ranges::count(kHealthMethods, method) > 0) return Access::kHealth;
  return std::ranges::count(kStatusMethods, method) > 0 ? Access::kStatus : Access::kAll;
}

Access access_granted(std::string_view authorization, const Credentials& credentials) {
  const std::string scheme = protocol::bearer("");
  if (!authorization.starts_with(scheme)) return Access::kHealth;
  const std::string_view token = authorization.substr(scheme.size());
  if (is_same_secret(token, credentials.token)) return Access::kAll;
  return is_same_secret(token, credentials.read_token) ? Access::kStatus : Access::kHealth;
}

}  // namespace shardrun::launcher
