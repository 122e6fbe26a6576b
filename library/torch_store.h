#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "runtime/base/key_value_store.h"
#include "shardrun/world.h"

/// The rendezvous where there is no coordinator, as under torchrun.
namespace shardrun::library {

std::unique_ptr<KeyValueStore> wrap_store(const c10::intrusive_ptr<c10d::Store>& store,
                                          std::chrono::seconds timeout);

/// The store at MASTER_ADDR and MASTER_PORT, which rank 0 serves unless torchrun's agent does.
std::unique_ptr<KeyValueStore> open_master_store(const World& world, std::chrono::seconds timeout);

/// The address of this host on the way to MASTER_ADDR, or on GLOO_SOCKET_IFNAME.
std::string own_address();

}  // namespace shardrun::library
