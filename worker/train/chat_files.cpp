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
  const auto repository = hub::open(request, progress, notify);
  config.chat.template_path = repository->fetch({kTokenizerFiles.begin(), kTokenizerFiles.end()});
  repository->fetch_if_reachable({"chat_template.json"});
  commits[key] = repository->commit();
  return config;
}

}  // namespace shardrun::worker
