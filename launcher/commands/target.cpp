#include "launcher/commands/target.h"

#include <chrono>
#include <thread>

#include <shardrun/v1/job.grpc.pb.h>

#include "launcher/output/output_folder.h"
#include "launcher/system/this_host.h"
#include "proto/convert.h"
#include "proto/worker_process.h"
#include "runtime/base/error.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using protocol::Address;

constexpr auto kCallPatience = 15s;
constexpr auto kFollowPatience = 3s;
constexpr auto kSilenceLimit = 60s;
/// A coordinator holds its folder for a moment before it listens, and after.
constexpr auto kFolderPatience = 5s;

Contact contact_for(const Address& address) {
  const std::string token = own_variable(protocol::kTokenVariable);
  if (!token.empty()) return {.address = address.text(), .token = token};
  // A local job's token goes only to the address that the job published.
  const std::optional<Contact> contact = find_local_contact(address.text());
  if (contact && (address.is_loopback() || address.host == host_name() || contact->address == address.text()))
    return *contact;
  throw InputError(
      "no job of yours on this host is at {}; name the job's output folder, or put its token in {} (the "
      "output folder has it in .shardrun/token)",
      address.text(), protocol::kTokenVariable);
}

/// The loopback address of a job on another host would lead to some other process of this one.
void check_is_in_reach(const Contact& contact, const std::string& folder) {
  const std::optional<Address> address = Address::parse(contact.address);
  if (!address || !address->is_loopback() || contact.host.empty() || contact.host == host_name()) return;
  throw Error(
      "the job at {0} runs on {1} and listens only there; run this command on {1}, or start the job with "
      "--api_address 0.0.0.0",
      folder, contact.host);
}

bool is_refusal(const grpc::Status& status) {
  return status.error_code() == grpc::UNAUTHENTICATED || status.error_code() == grpc::PERMISSION_DENIED;
}

std::string explain(const grpc::Status& status, const std::string& address) {
  const std::string& message = status.error_message();
  const auto mentions = [&](const char* words) { return message.find(words) != std::string::npos; };
  if (status.error_code() == grpc::DEADLINE_EXCEEDED)
    return fmt::format("no answer came from {} in {} s", address, kCallPatience.count());
  if (status.error_code() != grpc::UNAVAILABLE) return message;
  if (mentions("Connection refused")) {
    return fmt::format(
        "nothing listens at {}; without api_address, a job on one node answers only on its own host",
        address);
  }
  if (mentions("certificate") || mentions("handshake") || mentions("Handshake"))
    return fmt::format("the token is another job's: {} does not have the certificate that it names", address);
  return fmt::format("cannot talk to {} ({})", address, message);
}

/// Another host may have a folder of the same name.
bool holds_job(const fs::path& folder, const std::string& token) {
  const std::optional<Contact> contact = read_contact(ControlFiles(folder).contact);
  return contact && contact->token == token;
}

protocol::JobStatus last_status_in(const fs::path& folder) {
  if (std::optional<protocol::JobStatus> status = read_last_status(folder)) return *std::move(status);
  throw InputError("no job has run in {}; name a job's output_dir", folder.string());
}

}  // namespace

Target::Target(const std::string& name) : name_(name) {
  std::error_code ignored;
  if (fs::is_directory(name, ignored)) {
    folder_ = name;
  } else if (const std::optional<Address> address = Address::parse(name); address && address->port != 0) {
    given_ = contact_for(*address);
  } else {
    throw InputError(
        "{} is not a folder or a host:port; name a job's output_dir or its coordinator's address", name);
  }
}

protocol::JobStatus Target::call(Call call) {
  const auto deadline = std::chrono::steady_clock::now() + kFolderPatience;
  while (true) {
    if (folder_ && !is_claimed(*folder_)) {
      protocol::JobStatus status = last_status_in(*folder_);
      // A job that began meanwhile looks like one that was killed.
      if (!is_claimed(*folder_)) return status;
    }
    std::string problem = fmt::format(
        "only its owner can read its token; with a token in {}, name the host:port in .shardrun/address",
        protocol::kTokenVariable);
    if (const auto contact = given_ ? given_ : read_contact(ControlFiles(*folder_).contact)) {
      check_is_in_reach(*contact, name_);
      if (std::optional<protocol::JobStatus> status = ask(*contact, call, problem)) {
        if (!folder_ && holds_job(status->output_dir, contact->token)) folder_ = status->output_dir;
        return *std::move(status);
      }
    }
    if (!folder_ || std::chrono::steady_clock::now() > deadline) {
      throw Error("the job at {} does not answer: {}", name_, problem);
    }
    std::this_thread::sleep_for(20ms);
  }
}

void Target::read_logs(const LogsOptions& options, const LogSink& sink) {
  if (!given_) {
    launcher::read_logs(*folder_, options, [&] { return is_claimed(*folder_); }, sink);
    return;
  }
  v1::GetLogsRequest request;
  if (options.rank) request.set_rank(*options.rank);
  if (options.tail) request.set_tail(*options.tail);
  request.set_follow(options.follow);
  connect(*given_);
  const auto context = channel_->new_call();
  v1::Job::Stub job(channel_->get());
  const auto stream = job.GetLogs(context.get(), request);
  for (v1::LogChunk chunk; stream->Read(&chunk);) sink(chunk.rank(), chunk.text());
  const grpc::Status status = stream->Finish();
  if (status.error_code() == grpc::NOT_FOUND) throw InputError("{}", status.error_message());
  if (!status.ok())
    throw Error("cannot read the logs of the job at {}: {}", name_, explain(status, given_->address));
}

void Target::connect(const Contact& contact) {
  if (channel_ && token_ == contact.token) return;
  token_ = contact.token;
  channel_.emplace(contact.address, contact.token, protocol::ChannelOptions{.silence_limit = kSilenceLimit});
  if (replay_) follower_ = std::make_unique<Follower>(*channel_, *replay_, kFollowPatience);
}

std::optional<protocol::JobStatus> Target::ask(const Contact& contact, Call call, std::string& problem) {
  connect(contact);
  v1::Job::Stub job(channel_->get());
  const auto context = channel_->new_call();
  context->set_deadline(std::chrono::system_clock::now() + kCallPatience);
  v1::JobStatus reply;
  const grpc::Status status = call == Call::kSave   ? job.Save(context.get(), {}, &reply)
                              : call == Call::kStop ? job.Stop(context.get(), {}, &reply)
                                                    : job.GetStatus(context.get(), {}, &reply);
  if (status.ok()) return protocol::decode<protocol::JobStatus>(reply);
  if (given_ && is_refusal(status)) throw Error("the job at {} refuses: {}", name_, status.error_message());
  problem = explain(status, contact.address);
  return follower_ && !is_refusal(status) ? follower_->last_status() : std::nullopt;
}

}  // namespace shardrun::launcher
