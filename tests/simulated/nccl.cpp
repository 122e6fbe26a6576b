// Stands in for libnccl.so.2. A collective's bytes move during the call, but it counts as work on its stream.

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <random>

#include <unistd.h>

#pragma GCC visibility push(default)
#include "runtime/comm/nccl_api.h"
#pragma GCC visibility pop
#include "tests/simulated/device_memory.h"
#include "tests/simulated/devices.h"
#include "tests/simulated/mesh.h"
#include "tests/simulated/report.h"

namespace shardrun::comm::nccl {

using simulated::Bytes;
using simulated::Lane;
using simulated::Mesh;

struct Communicator {
  Mesh mesh;
  c10::DeviceIndex device;
  int collectives = 0;
  simulated::Moment latest;
  std::atomic<Result> error = Result::kSuccess;
};

namespace {

using Room = std::span<std::byte>;

struct LastCollective {
  simulated::Moment moment;
  pid_t process = 0;
};

/// By device.
struct LastCollectives : std::map<int, LastCollective> {};

/// The sends and receives since ncclGroupStart(), by peer.
struct Group {
  Communicator* communicator = nullptr;
  void* stream = nullptr;
  std::vector<Bytes> sends;
  std::vector<Room> receives;
};

thread_local Group group;

Group& group_for(Communicator* communicator, void* stream) {
  group.communicator = communicator;
  group.stream = stream;
  group.sends.resize(communicator->mesh.world_size());
  group.receives.resize(communicator->mesh.world_size());
  return group;
}

std::size_t size_of(std::size_t count, Type type) {
  if (type != Type::kByte && type != Type::kFloat)
    simulated::fail("NCCL is simulated for bytes and fp32 alone");
  return count * (type == Type::kFloat ? sizeof(float) : 1);
}

template <typename Byte>
std::vector<std::span<Byte>> slices(Byte* first, std::size_t size, int count) {
  std::vector<std::span<Byte>> result(count);
  for (int i = 0; i < count; ++i) result[i] = {first + i * size, size};
  return result;
}

void check_in_place(const char* name, Bytes slice, const std::vector<Bytes>& slices, int rank) {
  const bool overlaps = slice.data() < slices.back().data() + slices.back().size() &&
                        slices.front().data() < slice.data() + slice.size();
  if (overlaps && slice.data() != slices[rank].data()) simulated::fail("{} has buffers that overlap", name);
}

void put_on_stream(const char* name, Communicator& communicator, Lane lane, const std::vector<Bytes>& sends,
                   const std::vector<Room>& receives) {
  const auto lock = simulated::lock_state();
  if (simulated::device_of(lane) != communicator.device) {
    simulated::fail("{} is on {}, but its communicator on cuda:{}", name, simulated::name_of(lane),
                    int{communicator.device});
  }
  LastCollective& last = simulated::lasting<LastCollectives>()[communicator.device];
  if (!simulated::clock_of(lane).covers(last.moment)) {
    simulated::fail("a wait is missing: {} on {} may overtake a collective on {}, and so deadlock", name,
                    simulated::name_of(lane), simulated::name_of(last.moment.lane));
  }
  last = {simulated::enqueue(lane), ::getpid()};
  for (const Bytes bytes : sends) access_device_memory(lane, bytes, simulated::Use::kRead, name);
  for (const Room room : receives) access_device_memory(lane, room, simulated::Use::kWrite, name);
  communicator.latest = last.moment;
}

/// Returns what each rank sent here. After a fault that is nothing, and the stream never moves again.
std::vector<Mesh::Message> collective(const char* name, Communicator& communicator, void* stream,
                                      const std::vector<Bytes>& sends, const std::vector<Room>& receives) {
  const Lane lane = simulated::lane_of(stream);
  put_on_stream(name, communicator, lane, sends, receives);
  if (++communicator.collectives == simulated::setting("NCCL_FAULT", 0))
    communicator.error = Result::kSystemError;
  if (communicator.error == Result::kSuccess) {
    auto received = communicator.mesh.exchange(name, sends);
    if (received) return std::move(*received);
    communicator.error = Result::kRemoteError;
  }
  simulated::jam(lane);
  return {};
}

Result deliver(const char* name, Communicator& communicator, void* stream, const std::vector<Bytes>& sends,
               const std::vector<Room>& receives) {
  const std::vector<Mesh::Message> received = collective(name, communicator, stream, sends, receives);
  for (std::size_t peer = 0; peer < received.size(); ++peer) {
    if (received[peer].size() != receives[peer].size()) simulated::fail("{} has sizes that differ", name);
    std::ranges::copy(received[peer], receives[peer].begin());
  }
  return Result::kSuccess;
}

/// A peer may need this process until its own part is over.
void check_exit(int status, void* /*unused*/) {
  if (status != 0) return;
  // No lock: a forked child may find it taken for ever.
  for (const auto& [device, last] : simulated::lasting<LastCollectives>()) {
    if (last.process != ::getpid() || simulated::host_has_seen(last.moment)) continue;
    simulated::fail("a wait is missing: the process exits with a collective unfinished on {}",
                    simulated::name_of(last.moment.lane));
  }
}

[[maybe_unused]] const int exit_is_checked = ::on_exit(check_exit, nullptr);

}  // namespace

SHARDRUN_SIMULATED_EXPORT void _Exit(int status) noexcept {  // NOLINT(bugprone-reserved-identifier)
  check_exit(status, nullptr);
  simulated::leave(status);
}

Result ncclGetVersion(int* version) {
  *version = 22809;
  return Result::kSuccess;
}

const char* ncclGetErrorString(Result result) {
  return result == Result::kRemoteError ? "a simulated peer has gone" : "a simulated fault of the network";
}

const char* ncclGetLastError(Communicator* /*communicator*/) { return ""; }

Result ncclGetUniqueId(UniqueId* id) {
  *id = {};
  fmt::format_to(id->bytes.data(), "shardrun-simulated-{}-{}", ::getpid(), std::random_device()());
  return Result::kSuccess;
}

Result ncclCommInitRank(Communicator** communicator, int world_size, UniqueId id, int rank) {
  simulated::open_context(simulated::current_device());
  *communicator = new Communicator{Mesh(id.bytes.data(), rank, world_size), simulated::current_device()};
  return Result::kSuccess;
}

Result ncclCommGetAsyncError(Communicator* communicator, Result* error) {
  *error = communicator->error;
  return Result::kSuccess;
}

Result ncclCommDestroy(Communicator* communicator) {
  if (!simulated::host_has_seen(communicator->latest)) {
    simulated::fail(
        "a wait is missing: a communicator is destroyed in a collective, whose peers may be gone");
  }
  simulated::note("communicator destroyed");
  return ncclCommAbort(communicator);
}

Result ncclCommAbort(Communicator* communicator) {
  delete communicator;
  return Result::kSuccess;
}

Result ncclAllGather(const void* from, void* to, std::size_t count, Type type, Communicator* communicator,
                     void* stream) {
  const Mesh& mesh = communicator->mesh;
  const Bytes own = simulated::bytes_at(from, size_of(count, type));
  const std::vector<Room> rooms = slices(static_cast<std::byte*>(to), own.size(), mesh.world_size());
  check_in_place("ncclAllGather", own, {rooms.begin(), rooms.end()}, mesh.rank());
  return deliver("ncclAllGather", *communicator, stream, std::vector(mesh.world_size(), own), rooms);
}

Result ncclReduceScatter(const void* from, void* to, std::size_t count, Type type, Operation operation,
                         Communicator* communicator, void* stream) {
  if (type != Type::kFloat || operation != Operation::kSum)
    simulated::fail("NCCL is simulated for fp32 sums alone");
  const std::span sum(static_cast<float*>(to), count);
  const std::vector<Bytes> parts =
      slices(static_cast<const std::byte*>(from), sum.size_bytes(), communicator->mesh.world_size());
  check_in_place("ncclReduceScatter", std::as_bytes(sum), parts, communicator->mesh.rank());
  const std::vector<Mesh::Message> received =
      collective("ncclReduceScatter", *communicator, stream, parts, {std::as_writable_bytes(sum)});
  std::ranges::fill(sum, 0.0F);
  for (const Mesh::Message& part : received) {
    if (part.size() != sum.size_bytes()) simulated::fail("ncclReduceScatter has sizes that differ");
    std::transform(sum.begin(), sum.end(), reinterpret_cast<const float*>(part.data()), sum.begin(),
                   std::plus());
  }
  return Result::kSuccess;
}

Result ncclGroupStart() {
  group = {};
  return Result::kSuccess;
}

Result ncclSend(const void* from, std::size_t count, Type type, int peer, Communicator* communicator,
                void* stream) {
  group_for(communicator, stream).sends.at(peer) = simulated::bytes_at(from, size_of(count, type));
  return Result::kSuccess;
}

Result ncclRecv(void* to, std::size_t count, Type type, int peer, Communicator* communicator, void* stream) {
  group_for(communicator, stream).receives.at(peer) = {static_cast<std::byte*>(to), size_of(count, type)};
  return Result::kSuccess;
}

Result ncclGroupEnd() {
  return deliver("ncclSend and ncclRecv", *group.communicator, group.stream, group.sends, group.receives);
}

}  // namespace shardrun::comm::nccl
