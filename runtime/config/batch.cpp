#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/config/parts.h"

namespace shardrun::config {
namespace {

const std::string kGlobal = "global_batch_size";
const std::string kMicro = "per_device_train_batch_size";
const std::string kAccumulation = "gradient_accumulation_steps";

std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

/// A number that somebody wrote, not a default that "auto" stood for.
bool is_stated(const Settings& settings, const std::string& key) {
  return settings.has(key) && settings.find(key)->origin != Origin::kAuto;
}

/// The micro-batch that goes with a stated global batch.
std::int64_t micro_batch_for(std::int64_t global, Settings& settings, std::int64_t ranks) {
  const std::int64_t micro = settings.integer(kMicro);
  if (is_stated(settings, kMicro)) return micro;
  const bool accumulation_follows =
      settings.given(kGlobal) || (settings.has(kMicro) && global % (micro * ranks) == 0);
  if (accumulation_follows && !is_stated(settings, kAccumulation)) return micro;
  const std::int64_t derived = divide_up(global, settings.integer(kAccumulation) * ranks);
  settings.derive(kMicro, std::to_string(derived),
                  "the global batch, over the ranks and the accumulation steps");
  return derived;
}

bool multiplies_out(const BatchConfig& batch, Settings& settings, std::int64_t ranks) {
  const std::int64_t per_pass = batch.micro * ranks;
  return batch.global % per_pass == 0 &&
         (!is_stated(settings, kAccumulation) || batch.global / per_pass == settings.integer(kAccumulation));
}

[[noreturn]] void refuse_triad(const BatchConfig& batch, Settings& settings, std::int64_t ranks) {
  const bool fixed = is_stated(settings, kAccumulation);
  std::string factors = fmt::format("{} rank{}", ranks, ranks == 1 ? "" : "s");
  for (const std::string& key : {kMicro, kAccumulation}) {
    if (is_stated(settings, key)) {
      factors += fmt::format(" x {} ({})", settings.text(key), settings.find(key)->source);
    }
  }
  throw InputError(
      "{}, which is not {}{}; change one of them, or set global_batch_size to {} in the job, which holds at "
      "any world size",
      settings.quote(kGlobal), fixed && is_stated(settings, kMicro) ? "" : "a multiple of ", factors,
      batch.global);
}

}  // namespace

BatchConfig resolve_batch(Settings& settings, const Facts& facts, bool lenient) {
  const std::int64_t ranks = facts.world_size;
  auto batch = read_fields<BatchConfig>(settings);

  bool broken = false;
  if (settings.has(kGlobal)) {
    batch.global = settings.integer(kGlobal);
    batch.micro = micro_batch_for(batch.global, settings, ranks);
    broken = !settings.given(kGlobal) && !multiplies_out(batch, settings, ranks);
    if (broken && !facts.resumed_global_batch && !lenient) refuse_triad(batch, settings, ranks);
  } else {
    batch.micro = settings.integer(kMicro);
    const std::int64_t per_rank = batch.micro * settings.integer(kAccumulation);
    if (static_cast<double>(per_rank) * static_cast<double>(ranks) > kMaxCount) {
      throw InputError("{} and {}, which make a step of more than {:g} rows", settings.quote(kMicro),
                       settings.quote(kAccumulation), kMaxCount);
    }
    batch.global = per_rank * ranks;
    settings.derive(kGlobal, std::to_string(batch.global),
                    "the micro-batch x the accumulation steps x the ranks");
  }

  const bool kept = facts.resumed_global_batch && (broken || facts.resumed_global_batch != batch.global);
  if (kept) {
    settings.note("keeping the run's global batch of {}; at this world size the settings alone {}",
                  *facts.resumed_global_batch,
                  broken ? "do not multiply out" : fmt::format("give {}", batch.global));
    batch.global = *facts.resumed_global_batch;
    settings.derive(kGlobal, std::to_string(batch.global), "the run being continued");
  }
  const std::int64_t accumulation = divide_up(batch.global, batch.micro * ranks);
  if (accumulation != settings.integer(kAccumulation)) {
    if (is_stated(settings, kAccumulation) && !kept) {
      settings.note("{}, but a global batch of {} takes {} here", settings.quote(kAccumulation), batch.global,
                    accumulation);
    }
    settings.derive(kAccumulation, std::to_string(accumulation),
                    "the global batch, over the ranks and the micro-batch");
  }
  return batch;
}

}  // namespace shardrun::config
