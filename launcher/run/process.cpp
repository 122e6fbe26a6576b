#include <algorithm>
#include <filesystem>

#include <boost/algorithm/string/replace.hpp>

#include "launcher/agent/program.h"
#include "launcher/core/placement.h"
#include "launcher/run/facade.h"
#include "launcher/sites/numbers.h"
#include "launcher/system/network.h"
#include "launcher/system/this_host.h"
#include "runtime/base/error.h"
#include "runtime/config/keys.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;

constexpr int kOut = 1;
constexpr int kErr = 2;

/// From "3" or "0:1,1:3", as a mask of kOut and kErr.
int streams_of(const std::string& text, const char* flag, int local_rank) {
  int streams = 0;
  for (const std::string& item : config::split(text, ",")) {
    const std::size_t colon = item.find(':');
    const bool for_all = colon == std::string::npos;
    const std::optional<int> rank = for_all ? local_rank : parse_count(item.substr(0, colon));
    const std::optional<int> mask = parse_count(for_all ? text : item.substr(colon + 1));
    if (!rank || !mask || *mask > (kOut | kErr)) {
      throw InputError("--{} is '{}', but it must be 0, 1, 2 or 3, or a list such as 0:1,1:3", flag, text);
    }
    if (*rank == local_rank) streams = *mask;
  }
  return streams;
}

bool is_shown(const std::string& text, int local_rank) {
  bool shown = text.empty();
  for (const std::string& item : config::split(text, ",")) {
    const std::optional<int> rank = parse_count(item);
    if (!rank) throw InputError("--local_ranks_filter is '{}', but it must be a list such as 0,1", text);
    shown = shown || *rank == local_rank;
  }
  return shown;
}

Echo echo_of(const Program& program, const Place& place, const std::string& role) {
  const int teed = streams_of(program.tee, "tee", place.local_rank);
  const int hidden = streams_of(program.redirects, "redirects", place.local_rank) & ~teed;
  const bool shown = is_shown(program.local_ranks_filter, place.local_rank);
  std::string prefix = teed != 0 ? program.line_prefix : "";
  boost::replace_all(prefix, "${role_name}", role);
  boost::replace_all(prefix, "${local_rank}", std::to_string(place.local_rank));
  boost::replace_all(prefix, "${rank}", std::to_string(place.rank));
  return {.out = shown && (hidden & kOut) == 0, .err = shown && (hidden & kErr) == 0, .prefix = prefix};
}

std::string error_file(const Program& program, int rank) {
  std::error_code ignored;
  if (fs::is_directory(program.error_folder, ignored))
    return program.error_folder / fmt::format("rank-{}.error.json", rank);
  return fs::temp_directory_path(ignored) / fmt::format("{}-{}.error.json", program.error_stem, rank);
}

/// torchrun's and DeepSpeed's.
Environment place_variables(const Place& place) {
  Environment variables;
  const auto set = [&](int value, std::initializer_list<const char*> names) {
    for (const char* name : names) variables[name] = std::to_string(value);
  };
  set(place.rank, {"RANK", "ROLE_RANK"});
  set(place.world_size, {"WORLD_SIZE", "ROLE_WORLD_SIZE"});
  // Programs choose their GPU by it, and a task of Slurm's may see only its own.
  set(place.gpu.value_or(place.local_rank), {"LOCAL_RANK"});
  set(place.local_world_size, {"LOCAL_WORLD_SIZE", "LOCAL_SIZE"});
  set(place.group_rank, {"GROUP_RANK", "CROSS_RANK"});
  set(place.group_world_size, {"GROUP_WORLD_SIZE", "CROSS_SIZE"});
  set(place.restarts, {"TORCHELASTIC_RESTART_COUNT"});
  set(place.max_restarts, {"TORCHELASTIC_MAX_RESTARTS"});
  set(place.master_port, {"MASTER_PORT"});
  variables["MASTER_ADDR"] = place.master_addr;
  // So that rank 0 serves PyTorch's store.
  variables["TORCHELASTIC_USE_AGENT_STORE"] = "False";
  return variables;
}

/// Each gives way to the user's own setting.
Environment default_variables(const Place& place, const Environment& own) {
  Environment variables = {{"TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"}};
  if (place.local_world_size > 1) variables["OMP_NUM_THREADS"] = "1";
  // Left alone, Gloo takes the address of the host's name, and NCCL the first interface that it finds.
  if (const std::string interface = place.address.empty() ? "" : interface_of(place.address);
      !interface.empty()) {
    variables["GLOO_SOCKET_IFNAME"] = interface;
    if (!is_loopback(place.address)) variables["NCCL_SOCKET_IFNAME"] = "=" + interface;
  }
  std::erase_if(variables, [&](const auto& entry) { return own.contains(entry.first); });
  return variables;
}

void show_only_own_gpu(Environment& variables, const Environment& own) {
  const std::size_t index = parse_count(variables["LOCAL_RANK"]).value();
  const std::string listed = variable(own, "CUDA_VISIBLE_DEVICES");
  const std::vector<std::string> gpus = config::split(listed, ",");
  if (own.contains("CUDA_VISIBLE_DEVICES") && index >= gpus.size()) {
    throw InputError("--virtual_local_rank needs a GPU for local rank {}, but CUDA_VISIBLE_DEVICES is '{}'",
                     index, listed);
  }
  variables["CUDA_VISIBLE_DEVICES"] = gpus.empty() ? std::to_string(index) : gpus[index];
  variables["LOCAL_RANK"] = "0";
}

}  // namespace

Process describe_process(const Program& program, const Place& place) {
  const Environment own = own_environment();
  // A merge keeps the values that are there already.
  Environment variables = program.variables;
  variables.merge(place_variables(place));
  variables.merge(default_variables(place, own));
  variables["TORCHELASTIC_ERROR_FILE"] = error_file(program, place.rank);
  if (const std::string& folder = program.python_folder; !folder.empty()) {
    const std::string path = variable(own, "PYTHONPATH");
    variables["PYTHONPATH"] = path.empty() ? folder : folder + ':' + path;
  }
  offer_facade(variables, own);
  if (program.virtual_local_rank) show_only_own_gpu(variables, own);

  std::vector<std::string> command = program.command;
  for (std::string& word : command)
    boost::replace_all(word, "${local_rank}", std::to_string(place.local_rank));
  if (const std::optional<int> at = program.local_rank_at) {
    command.insert(command.begin() + std::min<std::ptrdiff_t>(*at, std::ssize(command)),
                   "--local_rank=" + variables["LOCAL_RANK"]);
  }
  if (variables["LOCAL_RANK"].empty()) variables.erase("LOCAL_RANK");
  Echo echo = echo_of(program, place, variables["ROLE_NAME"]);
  return {.command = std::move(command), .environment = std::move(variables), .echo = std::move(echo)};
}

}  // namespace shardrun::launcher
