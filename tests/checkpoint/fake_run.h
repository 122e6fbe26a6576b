#pragma once

#include <algorithm>
#include <atomic>
#include <barrier>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include <gmock/gmock.h>

#include "runtime/base/seeds.h"
#include "runtime/checkpoint/saver.h"
#include "runtime/checkpoint/start.h"
#include "runtime/comm/memory_store.h"

/// A run whose state at any step is known without training.
namespace shardrun::checkpoint::fake {

/// With a scalar, an empty parameter, and one smaller than the world.
inline const std::vector<ParameterShape> kParameters{
    {"embedding.weight", {7, 5}}, {"scale", {}}, {"empty", {0, 3}}, {"head.bias", {2}}};
inline const std::vector<std::string> kSlots{kMasterSlot, "exp_avg"};
inline const Attachments kAttachments{{kConfigFile, R"({"model_type": "fake", "torch_dtype": "float16"})"},
                                      {"vocab.txt", "a\nb\n"}};

/// tests/checkpoint/version-1 holds these values, so they must not change.
inline float value(std::int64_t step, const StateRange& range, std::int64_t element) {
  return static_cast<float>(derive_seed(step, range.parameter + range.slot, element) % 100'000) / 64;
}

inline std::vector<float> values(std::int64_t step, const StateRange& range) {
  std::vector<float> result(range.numel);
  for (std::int64_t i = 0; i < range.numel; ++i) result[i] = value(step, range, range.begin + i);
  return result;
}

inline StateReader state_at(std::int64_t step) {
  return [step](const StateRange& range, std::span<float> out) {
    std::ranges::copy(values(step, range), out.begin());
  };
}

inline std::vector<StateRange> owned_by(int rank, int world_size) {
  std::vector<StateRange> ranges;
  for (const ParameterShape& parameter : kParameters) {
    const std::int64_t begin = parameter.numel() * rank / world_size;
    const std::int64_t end = parameter.numel() * (rank + 1) / world_size;
    for (const std::string& slot : kSlots) ranges.push_back({parameter.name, slot, begin, end - begin});
  }
  return ranges;
}

/// Steps that end in 9 are saved as temporary.
inline Manifest manifest_at(std::int64_t step) {
  Manifest manifest{.step = step,
                    .temporary = step % 10 == 9,
                    .global_batch = 12,
                    .applied_steps = step - 1,
                    .skipped_steps = 1,
                    .loss_scale = LossScaleRecord{.scale = 32768, .credit = 2, .clean_steps = 5},
                    .run = {{"task", "causal_lm"}},
                    .values = {{"loss_sum", 0.1 + 0.2}}};
  for (const ParameterShape& parameter : kParameters)
    manifest.tensors.push_back({parameter, kSlots, step - 1});
  return manifest;
}

/// Runs `work` on a thread for each rank, and returns what each threw: "", or its type and message.
inline std::vector<std::string> on_ranks(int world_size, const std::function<void(Group&)>& work) {
  comm::MemoryStore store;
  std::barrier barrier(world_size);
  std::vector<std::vector<std::int64_t>> terms(world_size);
  std::vector<std::string> errors(world_size);
  const auto run_rank = [&](int rank) {
    Group group(rank, world_size, store, [&](std::span<std::int64_t> sum) {
      terms[rank].assign(sum.begin(), sum.end());
      barrier.arrive_and_wait();
      std::ranges::fill(sum, 0);
      for (const auto& term : terms) std::ranges::transform(sum, term, sum.begin(), std::plus());
      barrier.arrive_and_wait();
    });
    try {
      work(group);
    } catch (const InputError& error) {
      errors[rank] = fmt::format("input: {}", error.what());
    } catch (const PeerError& error) {
      errors[rank] = fmt::format("peer: {}", error.what());
    } catch (const Error& error) {
      errors[rank] = fmt::format("error: {}", error.what());
    }
  };
  std::vector<std::thread> threads;
  threads.reserve(world_size);
  for (int rank = 0; rank < world_size; ++rank) threads.emplace_back(run_rank, rank);
  for (std::thread& thread : threads) thread.join();
  return errors;
}

inline auto all_succeed() { return testing::Each(""); }

inline std::vector<std::string> try_to_save(const OutputFolder& folder, int world_size,
                                            const std::vector<std::int64_t>& steps, std::int64_t keep = 0) {
  return on_ranks(world_size, [&](Group& group) {
    Saver saver(folder, group, {.attachments = kAttachments, .keep = keep, .block_numel = 16});
    for (const std::int64_t step : steps) {
      saver.save(manifest_at(step), owned_by(group.rank(), world_size), state_at(step));
    }
    saver.wait();
  });
}

inline void save(const std::filesystem::path& folder, int world_size, const std::vector<std::int64_t>& steps,
                 std::int64_t keep = 0) {
  ASSERT_THAT(try_to_save(OutputFolder(folder), world_size, steps, keep), all_succeed());
}

inline void expect_state(const Reader& reader, const std::vector<StateRange>& ranges) {
  for (const StateRange& range : ranges) {
    std::vector<float> read(range.numel);
    reader.read(range, read);
    EXPECT_EQ(read, values(reader.manifest().step, range)) << tensor_name(range);
  }
}

struct Begun {
  /// 0 for a fresh start.
  std::int64_t step = 0;
  std::string notes;
  std::vector<std::string> errors;
};

/// Does what a job does before its first step, and checks the state that each rank loads.
inline Begun begin(const std::filesystem::path& path, int world_size = 2, const StartOptions& options = {}) {
  const OutputFolder folder(path);
  Begun begun;
  begun.errors = on_ranks(world_size, [&](Group& group) {
    const Notify notify = [&](const std::string& line) {
      if (group.rank() == 0) begun.notes += line + "\n";
    };
    const Start start = find_start(folder, options, group, ignore_progress, notify);
    if (start.checkpoint) expect_state(*start.checkpoint, owned_by(group.rank(), world_size));
    group.on_rank_zero([&] {
      prepare_folder(folder, start, notify);
      if (start.checkpoint) begun.step = start.checkpoint->manifest().step;
    });
  });
  return begun;
}

/// A disk on which `fault` happens in place of the change numbered `point`.
inline Disk faulty_disk(int point, std::atomic<int>& changes,
                        const std::function<void(const std::filesystem::path&)>& fault) {
  return Disk([point, &changes, fault](std::string_view /*action*/, const std::filesystem::path& path) {
    if (changes++ == point) fault(path);
  });
}

inline void run_out_of_space(const std::filesystem::path& path) {
  throw Error("cannot write {}: No space left on device", path.string());
}

inline std::vector<std::string> names_in(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder))
    names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

}  // namespace shardrun::checkpoint::fake
