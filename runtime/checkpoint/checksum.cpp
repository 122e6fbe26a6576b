#include "runtime/checkpoint/checksum.h"

#define XXH_INLINE_ALL
#include <fmt/format.h>
#include <xxhash.h>

namespace shardrun::checkpoint {

struct Checksum::State {
  XXH3_state_t hash;
};

Checksum::Checksum() : state_(std::make_unique<State>()) { XXH3_64bits_reset(&state_->hash); }

Checksum::~Checksum() = default;

void Checksum::add(std::span<const std::byte> bytes) {
  XXH3_64bits_update(&state_->hash, bytes.data(), bytes.size());
}

std::string Checksum::text() const { return fmt::format("{:016x}", XXH3_64bits_digest(&state_->hash)); }

std::string checksum_of(std::string_view content) {
  Checksum checksum;
  checksum.add(content);
  return checksum.text();
}

}  // namespace shardrun::checkpoint
