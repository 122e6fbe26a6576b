#include "library/random_state.h"

#include <algorithm>
#include <mutex>

#include <ATen/Context.h>
#include <ATen/ops/from_blob.h>
#include <nlohmann/json.hpp>

#include "library/process.h"

namespace shardrun::library {
namespace {

using Json = nlohmann::json;

/// Calls `visit` with the name of each kind of device in use, and its default generator.
void for_each_generator(const auto& visit) {
  for (const c10::Device device : {c10::Device(c10::kCPU), process().device}) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::lock_guard lock(generator.mutex());
    visit(c10::DeviceTypeName(device.type(), /*lower_case=*/true), generator);
  }
}

std::string to_cbor(const Json& json) {
  std::string bytes;
  Json::to_cbor(json, bytes);
  return bytes;
}

}  // namespace

std::string gather_rank_states(const std::string& program_state) {
  Json own = {{"program", Json::binary({program_state.begin(), program_state.end()})}};
  for_each_generator([&](const std::string& name, const at::Generator& generator) {
    const at::Tensor state = generator.get_state();
    const auto* bytes = state.const_data_ptr<std::uint8_t>();
    own[name] = Json::binary({bytes, bytes + state.numel()});
  });
  Json all = Json::array();
  for (const std::string& state : process().writer->group().gather(to_cbor(own)))
    all.push_back(Json::from_cbor(state));
  return to_cbor(all);
}

std::string restore_rank_state(const std::string& file) {
  Json all = Json::from_cbor(file);
  const auto rank = static_cast<std::size_t>(process().index());
  if (rank >= all.size() && std::count(all.begin(), all.end(), all.at(0)) < std::ssize(all)) return "";
  Json& own = all.at(rank < all.size() ? rank : 0);
  for_each_generator([&](const std::string& name, at::Generator& generator) {
    if (!own.contains(name)) return;
    Json::binary_t& bytes = own[name].get_binary();
    generator.set_state(at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte));
  });
  const Json::binary_t& program_state = own.at("program").get_binary();
  return {program_state.begin(), program_state.end()};
}

}  // namespace shardrun::library
