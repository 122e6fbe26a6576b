#include "runtime/checkpoint/float_types.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

namespace shardrun::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

struct Traits {
  std::string_view safetensors_name;
  std::string_view torch_name;
  std::int64_t bytes;
};

/// In the order of FloatType.
constexpr std::array<Traits, 4> kTraits{
    {{"F32", "float32", 4}, {"F16", "float16", 2}, {"BF16", "bfloat16", 2}, {"F64", "float64", 8}}};

/// Calls `use` with a value of the C++ type that stands for `type`.
void with_type(FloatType type, const auto& use) {
  if (type == FloatType::kF32) use(float{});
  if (type == FloatType::kF16) use(c10::Half{});
  if (type == FloatType::kBf16) use(c10::BFloat16{});
  if (type == FloatType::kF64) use(double{});
}

}  // namespace

std::optional<FloatType> find_float_type(std::string_view name) {
  for (std::size_t i = 0; i < kTraits.size(); ++i) {
    if (kTraits[i].safetensors_name == name) return static_cast<FloatType>(i);
  }
  return std::nullopt;
}

std::string_view safetensors_name(FloatType type) { return kTraits[static_cast<int>(type)].safetensors_name; }
std::string_view torch_name(FloatType type) { return kTraits[static_cast<int>(type)].torch_name; }
std::int64_t element_bytes(FloatType type) { return kTraits[static_cast<int>(type)].bytes; }

void decode(FloatType type, std::span<const std::byte> bytes, std::span<float> out) {
  with_type(type, [bytes, out](auto stored) {
    for (std::size_t i = 0; i < out.size(); ++i) {
      std::memcpy(&stored, &bytes[i * sizeof stored], sizeof stored);
      out[i] = static_cast<float>(stored);
    }
  });
}

void encode(FloatType type, std::span<const float> values, std::span<std::byte> bytes) {
  with_type(type, [values, bytes](auto stored) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      stored = values[i];
      std::memcpy(&bytes[i * sizeof stored], &stored, sizeof stored);
    }
  });
}

void check_fit(FloatType type, std::span<const float> values, std::string_view tensor) {
  if (element_bytes(type) > 2) return;
  // Halfway from the largest number to the next power of two, where rounding goes up.
  const float limit = type == FloatType::kF16 ? 65520.0F : 0x1.ffp127F;
  for (const float value : values) {
    if (std::abs(value) < limit || !std::isfinite(value)) continue;
    throw RangeError("{} has a weight of {:g}, which is out of the range of {} and would become infinite",
                     tensor, value, torch_name(type));
  }
}

}  // namespace shardrun::checkpoint
