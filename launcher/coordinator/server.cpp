#include "launcher/coordinator/server.h"

#include <chrono>

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <shardrun/v1/job.grpc.pb.h>

#include "launcher/coordinator/stream.h"
#include "proto/channel.h"
#include "proto/job_convert.h"
#include "runtime/base/error.h"

namespace shardrun::launcher {
namespace {

using Context = grpc::CallbackServerContext;

constexpr const char* kLoopback = "127.0.0.1";

grpc::Status authenticate(const Context& context, const std::string& authorization) {
  const auto entry = context.client_metadata().find(protocol::kAuthorizationKey);
  if (entry != context.client_metadata().end() && entry->second.size() == authorization.size()) {
    // In constant time.
    unsigned difference = 0;
    for (std::size_t i = 0; i < authorization.size(); ++i)
      difference |= authorization[i] ^ entry->second.data()[i];
    if (difference == 0) return grpc::Status::OK;
  }
  return {grpc::UNAUTHENTICATED, "the call does not carry this job's token"};
}

class JobService final : public v1::Job::CallbackService {
 public:
  JobService(Host& host, const std::string& authorization) : host_(host), authorization_(authorization) {}

  grpc::ServerUnaryReactor* GetStatus(Context* context, const v1::GetStatusRequest*,
                                      v1::JobStatus* reply) override {
    return serve(*context, std::nullopt, *reply);
  }
  grpc::ServerUnaryReactor* Save(Context* context, const v1::SaveRequest*, v1::JobStatus* reply) override {
    return serve(*context, SaveAsked{}, *reply);
  }
  grpc::ServerUnaryReactor* Stop(Context* context, const v1::StopRequest*, v1::JobStatus* reply) override {
    return serve(*context, StopAsked{"stop request"}, *reply);
  }

 private:
  grpc::ServerUnaryReactor* serve(Context& context, const std::optional<Event>& event, v1::JobStatus& reply) {
    return answer(host_, context, authenticate(context, authorization_),
                  [this, event, &reply](grpc::ServerUnaryReactor& call) {
                    if (event) host_.handle(*event);
                    reply = protocol::encode(host_.status());
                    call.Finish(grpc::Status::OK);
                  });
  }

  Host& host_;
  const std::string& authorization_;
};

class GrpcServer final : public Server {
 public:
  GrpcServer(Host& host, const std::string& token)
      : host_(host),
        authorization_(protocol::bearer(token)),
        switchboard_(Switchboard::create(
            host, [this](const Context& context, Caller) { return authenticate(context, authorization_); })) {
    grpc::ServerBuilder builder;
    builder.AddListeningPort(fmt::format("{}:0", kLoopback), grpc::InsecureServerCredentials(), &port_);
    // With it, two jobs could be given the same free port.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.SetMaxReceiveMessageSize(protocol::kMaxMessageBytes);
    builder.RegisterService(&job_);
    for (grpc::Service* service : switchboard_->services()) builder.RegisterService(service);
    server_ = builder.BuildAndStart();
    if (!server_ || port_ == 0) throw Error("cannot listen on {}; is the loopback interface up?", kLoopback);
  }

  std::string address() const override { return fmt::format("{}:{}", kLoopback, port_); }
  Switchboard& switchboard() override { return *switchboard_; }

  void shut_down() override {
    host_.post([this] { switchboard_->close(); });
    server_->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(200));
  }

 private:
  Host& host_;
  const std::string authorization_;
  const std::unique_ptr<Switchboard> switchboard_;
  JobService job_{host_, authorization_};
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

std::unique_ptr<Server> Server::listen(Host& host, const std::string& token) {
  return std::make_unique<GrpcServer>(host, token);
}

}  // namespace shardrun::launcher
