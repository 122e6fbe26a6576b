#include "proto/channel.h"

#include <utility>

#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

namespace shardrun::protocol {

Channel::Channel(const std::string& address, std::string token) : token_(std::move(token)) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // The scheme spares a literal address the start-up of the DNS resolver.
  const bool literal = address.find_first_not_of("0123456789.:") == std::string::npos;
  channel_ = grpc::CreateCustomChannel((literal ? "ipv4:" : "dns:///") + address,
                                       grpc::InsecureChannelCredentials(), arguments);
}

std::unique_ptr<grpc::ClientContext> Channel::new_call() const {
  auto context = std::make_unique<grpc::ClientContext>();
  context->AddMetadata(kAuthorizationKey, bearer(token_));
  return context;
}

}  // namespace shardrun::protocol
