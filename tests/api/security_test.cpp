#include <thread>

#include <gmock/gmock.h>
#include <shardrun/v1/job.grpc.pb.h>

#include "launcher/security/access.h"
#include "launcher/security/listener.h"
#include "runtime/base/error.h"
#include "runtime/base/files.h"
#include "tests/support/temp_folder.h"

namespace shardrun::launcher {
namespace {

using protocol::Address;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr const char* kSecret = "sixteen or more characters";
const Address kLoopback{.host = "127.0.0.1"};

/// A server that counts the calls which reach it.
class Guarded final : public v1::Job::Service {
 public:
  explicit Guarded(const Credentials& credentials) : listener_(kLoopback, credentials, {this}) {}

  grpc::Status Stop(grpc::ServerContext*, const v1::StopRequest*, v1::JobStatus*) override {
    ++stops;
    return grpc::Status::OK;
  }

  grpc::StatusCode stop_with(const std::string& token) const {
    const protocol::Channel channel(address().text(), token);
    v1::JobStatus reply;
    return v1::Job::Stub(channel.get()).Stop(channel.new_call().get(), {}, &reply).error_code();
  }

  const Address& address() const { return listener_.address(); }

  std::atomic<int> stops = 0;

 private:
  Listener listener_;
};

std::string pin_in(const std::string& token) { return token.substr(token.find('.')); }
std::string secret_in(const std::string& token) { return token.substr(0, token.find('.')); }

TEST(Listener, OnlyTheTokenReachesAService) {
  for (const Credentials& credentials :
       {make_credentials(kLoopback), make_credentials({.host = "0.0.0.0"})}) {
    Guarded server(credentials);
    std::string wrong = credentials.token;
    wrong[0] = wrong[0] == '0' ? '1' : '0';
    EXPECT_EQ(server.stop_with(wrong), grpc::UNAUTHENTICATED);
    EXPECT_EQ(server.stop_with(credentials.read_token), grpc::PERMISSION_DENIED);
    EXPECT_EQ(server.stops, 0);
    EXPECT_EQ(server.stop_with(credentials.token), grpc::OK);
    EXPECT_EQ(server.stops, 1);
  }
}

TEST(Channel, SendsNothingToAServerWithAnotherKey) {
  const Credentials ours = derive_credentials(kSecret, "test");
  // It would take our token, if it were sent.
  Credentials other = derive_credentials(kSecret, "another purpose");
  other.token = ours.token;
  Guarded server(other);
  EXPECT_EQ(server.stop_with(ours.token), grpc::UNAVAILABLE);
  EXPECT_EQ(server.stop_with(secret_in(ours.token)), grpc::UNAVAILABLE);
  EXPECT_EQ(server.stops, 0);
  EXPECT_EQ(Guarded({.token = ours.token}).stop_with(ours.token), grpc::UNAVAILABLE);
}

TEST(Channel, KeepsATokenWithoutAPinOnTheLoopbackInterface) {
  EXPECT_THAT([] { protocol::Channel("127.0.0.2:1", make_secret()); },
              ThrowsMessage<InputError>(HasSubstr("is not sent to 127.0.0.2:1")));
  EXPECT_THROW(protocol::Channel("127.0.0.1:1", "two words"), InputError);
  EXPECT_THROW(Listener({.host = "127.0.0.2"}, make_credentials(kLoopback), {}), Error);
}

TEST(Listener, NamesAPortThatIsInUse) {
  const Credentials credentials = make_credentials(kLoopback);
  const Guarded first(credentials);
  EXPECT_THAT([&] { Listener(first.address(), credentials, {}); },
              ThrowsMessage<InputError>(HasSubstr("in use")));
}

TEST(Credentials, ASecretGivesBothSidesTheSameOnes) {
  Guarded server(derive_credentials(kSecret, "agent"));
  EXPECT_EQ(server.stop_with(derive_credentials(kSecret, "agent").token), grpc::OK);
  EXPECT_NE(server.stop_with(derive_credentials("another long enough secret", "agent").token), grpc::OK);
  EXPECT_THROW(derive_credentials("hunter2", "agent"), InputError);
}

TEST(Credentials, ASharedSecretOnlyLetsANodeJoin) {
  const Credentials job = make_joinable_credentials(kSecret, "job");
  const std::string derived = derive_credentials(kSecret, "job").token;
  EXPECT_EQ(pin_in(job.token), pin_in(derived));
  EXPECT_NE(job.token, make_joinable_credentials(kSecret, "job").token);
  const Bearer node = identify(protocol::bearer(derived), job);
  EXPECT_TRUE(may_call(node, "/shardrun.v1.Agents/Attend"));
  for (const char* method :
       {"/shardrun.v1.Job/Stop", "/shardrun.v1.Store/Access", "/shardrun.v1.Workers/Attend"})
    EXPECT_FALSE(may_call(node, method)) << method;
}

TEST(Access, AnEmptyTokenIsNobodys) {
  EXPECT_EQ(identify("Bearer ", make_credentials(kLoopback)), Bearer::kStranger);
  EXPECT_FALSE(may_call(Bearer::kReader, "/shardrun.v1.Job/AMethodOfTomorrow"));
}

TEST(Credentials, TheUsersCertificateMustFitItsKey) {
  const test::TempFolder folder;
  const Credentials one = derive_credentials(kSecret, "one");
  const auto both = folder.path() / "both.pem";
  const auto stray = folder.path() / "stray.pem";
  write_file_atomically(both, one.private_key + one.certificate);
  write_file_atomically(stray, derive_credentials(kSecret, "two").private_key);

  const Credentials given = make_credentials(kLoopback, {both, both});
  EXPECT_EQ(given.certificate, one.certificate) << "the key must not be published with it";
  EXPECT_EQ(Guarded(given).stop_with(given.token), grpc::OK);
  const auto refusal = [](const char* words) { return ThrowsMessage<InputError>(HasSubstr(words)); };
  EXPECT_THAT([&] { make_credentials(kLoopback, {both, stray}); }, refusal("is not the key of"));
  EXPECT_THAT([&] { make_credentials(kLoopback, {stray, stray}); }, refusal("no PEM certificate"));
  EXPECT_THAT([&] { make_credentials(kLoopback, {both, ""}); }, refusal("go together"));
}

TEST(Secret, IsMadeOnceAndKeptPrivate) {
  const test::TempFolder folder;
  const auto file = folder.path() / "new" / "secret";
  std::vector<std::string> secrets(4);
  {
    std::vector<std::jthread> racers;
    racers.reserve(secrets.size());
    for (std::string& secret : secrets) racers.emplace_back([&] { secret = read_or_make_secret(file); });
  }
  EXPECT_THAT(secrets, ::testing::Each(read_secret(file)));
  std::filesystem::permissions(file, std::filesystem::perms::group_read, std::filesystem::perm_options::add);
  EXPECT_THAT([&] { read_secret(file); }, ThrowsMessage<InputError>(HasSubstr("chmod 600")));
}

TEST(Address, TakesNamesAndLiterals) {
  for (const char* text : {"node-1.lan:80", "10.0.0.1:65535", "[fe80::1]:29400"})
    EXPECT_EQ(Address::parse(text).value().text(), text);
  EXPECT_EQ(Address::parse("::").value().text(), "[::]:0");
  for (const char* text : {"", ":80", "a:", "a:65536", "a:-1", "a:8x", "a b:1", "out/run:1", "[a]:1"})
    EXPECT_FALSE(Address::parse(text)) << text;
}

}  // namespace
}  // namespace shardrun::launcher
