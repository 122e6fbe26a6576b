#include "launcher/security/listener.h"

#include <algorithm>

#include <grpc/health/v1/health.pb.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/auth_metadata_processor.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <sys/resource.h>

#include "launcher/security/access.h"
#include "launcher/system/network.h"
#include "runtime/base/error.h"

namespace shardrun::launcher {
namespace {

constexpr rlim_t kWantedDescriptors = 1 << 16;
constexpr int kCallsPerConnection = 256;
constexpr int kMaxThreads = 256;
constexpr int kHandshakeMilliseconds = 30'000;
constexpr int kIdleMilliseconds = 120'000;

/// Sees each call's metadata before its messages are read.
class Gate final : public grpc::AuthMetadataProcessor {
 public:
  explicit Gate(Credentials credentials) : credentials_(std::move(credentials)) {}

  bool IsBlocking() const override { return false; }

  grpc::Status Process(const InputMetadata& metadata, grpc::AuthContext*, OutputMetadata*,
                       OutputMetadata*) override {
    const auto value_of = [&](const char* key) {
      const auto entry = metadata.find(key);
      return entry == metadata.end() ? "" : std::string_view(entry->second.data(), entry->second.size());
    };
    const Bearer bearer = identify(value_of(protocol::kAuthorizationKey), credentials_);
    if (may_call(bearer, value_of(":path"))) return grpc::Status::OK;
    if (bearer == Bearer::kReader)
      return {grpc::PERMISSION_DENIED, "the read-only token allows status alone"};
    return {grpc::UNAUTHENTICATED, "the call does not carry this job's token"};
  }

 private:
  const Credentials credentials_;
};

std::shared_ptr<grpc::ServerCredentials> guarded(const Credentials& credentials) {
  grpc::SslServerCredentialsOptions tls;
  tls.pem_key_cert_pairs.push_back({credentials.private_key, credentials.certificate});
  // The local kind is plain text on the wire. Unlike the insecure kind, it takes a processor.
  auto result = credentials.certificate.empty() ? grpc::experimental::LocalServerCredentials(LOCAL_TCP)
                                                : grpc::SslServerCredentials(tls);
  result->SetAuthMetadataProcessor(std::make_shared<Gate>(credentials));
  return result;
}

/// Each worker has a connection, and the usual soft limit is 1,024.
void raise_descriptor_limit() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::max(limit.rlim_cur, std::min(limit.rlim_max, kWantedDescriptors));
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

void set_limits(grpc::ServerBuilder& builder) {
  // With it, two jobs could be given the same free port.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kCallsPerConnection);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kHandshakeMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, kIdleMilliseconds);
  // Clients with a silence_limit ping far more often than gRPC allows by default.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxThreads));
  builder.SetMaxReceiveMessageSize(protocol::kMaxMessageBytes);
}

}  // namespace

Listener::Listener(const protocol::Address& address, const Credentials& credentials,
                   const std::vector<grpc::Service*>& services)
    : address_(address) {
  if (credentials.certificate.empty() && !address.is_loopback())
    throw Error("cannot listen on {} without a certificate", address.text());
  raise_descriptor_limit();
  // gRPC only logs why it cannot listen, so the address is tried first.
  if (const std::string problem = obstacle_to_listening(address.host, address.port); !problem.empty())
    throw InputError("cannot listen on {}: {}", address.text(), problem);

  grpc::EnableDefaultHealthCheckService(true);
  // Links the description of that service, which gRPC lacks and reflection needs.
  grpc::health::v1::HealthCheckRequest::descriptor();
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  builder.AddListeningPort(address.text(), guarded(credentials), &address_.port);
  set_limits(builder);
  for (grpc::Service* service : services) builder.RegisterService(service);
  server_ = builder.BuildAndStart();
  if (!server_ || address_.port == 0) throw Error("cannot listen on {}", address.text());
  if (address.is_wildcard()) address_.host = "127.0.0.1";
}

Listener::~Listener() { shut_down(std::chrono::milliseconds(0)); }

void Listener::shut_down(std::chrono::milliseconds grace) {
  server_->Shutdown(std::chrono::system_clock::now() + grace);
}

}  // namespace shardrun::launcher
