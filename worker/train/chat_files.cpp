#include "worker/train/chat_files.h"

#include <filesystem>

#include "runtime/data/chat/templates.h"
#include "runtime/data/tokenizer/files.h"
#include "runtime/hub/hub.h"

namespace shardrun::worker {
namespace {

/// The ranks may start on both sides of midnight, or in different time zones.
std::string date_of_run(const Team& team) {
  if (team.pinned.contains(kTemplateDate)) return team.pinned.at(kTemplateDate);
  if (team.store == nullptr) return data::today();
  constexpr const char* kKey = "chat/date";
  if (team.rank == 0 && !team.store->try_get(kKey)) team.store->set(kKey, data::today());
  return team.store->get(kKey);
}

}  // namespace

config::DataConfig with_chat_files(const config::Job& job, const Progress& progress, const Notify& notify,
                                   const Team& team, Commits& commits) {
  config::DataConfig config = job.data;
  config.chat.date = date_of_run(team);
  const std::string name = config.chat.template_path;
  if (name.empty() || std::filesystem::path(name).is_absolute()) return config;

  const std::string key = name + "@main";
  hub::Request request{
      .name_or_path = name, .cache_dir = job.model.cache_dir, .files = data::tokenizer_file_names()};
  if (team.pinned.contains(key)) request.commit = team.pinned.at(key);
  if (commits.contains(key)) request.commit = commits.at(key);
  request.moves_ref = request.commit.empty();
  const std::vector<std::string> found = once_per_node(team, "template", [&] {
    const auto repository = hub::open(request, progress, notify);
    // The end token comes with the template, and it takes all of a tokenizer's files to tell which that is.
    std::vector<std::string> names = data::tokenizer_file_names();
    names.emplace_back("config.json");
    repository->fetch_if_reachable(names);
    const std::string folder = repository->fetch({kTokenizerFiles.begin(), kTokenizerFiles.end()});
    return std::vector{folder, repository->commit()};
  });
  config.chat.template_path = found.at(0);
  commits[key] = found.at(1);
  return config;
}

}  // namespace shardrun::worker
