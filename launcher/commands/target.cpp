#include "launcher/commands/target.h"

#include <chrono>
#include <cstdlib>
#include <thread>

#include <shardrun/v1/job.grpc.pb.h>

#include "launcher/agent/inventory.h"
#include "launcher/output/output_folder.h"
#include "proto/channel.h"
#include "proto/job_convert.h"
#include "proto/worker_process.h"
#include "runtime/base/error.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr auto kCallPatience = 15s;
/// A coordinator holds its folder for a moment before it listens, and after.
constexpr auto kFolderPatience = 5s;

bool looks_like_address(const std::string& name) {
  const std::size_t colon = name.rfind(':');
  return colon != std::string::npos && colon > 0 && colon + 1 < name.size() &&
         name.find('/') == std::string::npos &&
         name.find_first_not_of("0123456789", colon + 1) == std::string::npos;
}

/// A local job's token is never sent to another host.
Contact contact_for(const std::string& address) {
  if (const char* token = std::getenv(protocol::kTokenVariable)) return {.address = address, .token = token};
  const std::string host = address.substr(0, address.rfind(':'));
  const bool local = host == "127.0.0.1" || host == "localhost" || host == host_name();
  if (const std::optional<Contact> contact = local ? find_local_contact(address) : std::nullopt)
    return *contact;
  throw InputError(
      "no job of yours on this host is at {}; name the job's output folder, or put its token in {}", address,
      protocol::kTokenVariable);
}

grpc::Status ask(const Contact& contact, Target::Call call, v1::JobStatus& reply) {
  const protocol::Channel channel(contact.address, contact.token);
  v1::Job::Stub job(channel.get());
  const auto context = channel.new_call();
  context->set_deadline(std::chrono::system_clock::now() + kCallPatience);
  if (call == Target::Call::kSave) return job.Save(context.get(), {}, &reply);
  if (call == Target::Call::kStop) return job.Stop(context.get(), {}, &reply);
  return job.GetStatus(context.get(), {}, &reply);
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
  } else if (looks_like_address(name)) {
    given_ = contact_for(name);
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
    const std::optional<Contact> contact = given_ ? given_ : read_contact(ControlFiles(*folder_).contact);
    std::string problem = "only its owner can read its address and token";
    if (contact) {
      v1::JobStatus reply;
      const grpc::Status status = ask(*contact, call, reply);
      if (status.ok()) {
        if (!folder_ && is_claimed(reply.output_dir())) folder_ = reply.output_dir();
        return protocol::decode(reply);
      }
      problem =
          status.error_code() == grpc::UNAVAILABLE
              ? fmt::format("nothing listens at {}; a job answers only on its own host", contact->address)
              : status.error_message();
    }
    if (!folder_ || std::chrono::steady_clock::now() > deadline) {
      throw Error("the job at {} does not answer: {}", name_, problem);
    }
    std::this_thread::sleep_for(20ms);
  }
}

fs::path Target::output_dir() { return folder_ ? *folder_ : fs::path(call().output_dir); }

}  // namespace shardrun::launcher
