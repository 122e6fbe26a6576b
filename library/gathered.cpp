#include <exception>
#include <map>
#include <set>
#include <utility>

#include "library/init_storage.h"
#include "library/process.h"
#include "runtime/zero/dispatch/engine_lock.h"
#include "shardrun/engine.h"

namespace shardrun {

struct GatheredParameters::Scope {
  void release(bool keep_changes) const {
    const int rank = join().rank;
    const zero::EngineCall call;
    for (const auto& [shards, parameters] : held) {
      if (shards->engine)
        shards->engine->release(parameters, keep_changes && modifier_rank.value_or(rank) == rank);
    }
    for (const at::Tensor& tensor : unadopted) {
      if (auto* storage = library::InitStorage::of(tensor)) storage->release(keep_changes, modifier_rank);
    }
  }

  /// Views of the parameters that zero.Init has sharded and no engine has yet.
  std::vector<at::Tensor> unadopted;
  std::vector<std::pair<std::shared_ptr<library::Shards>, std::vector<int>>> held;
  std::optional<int> modifier_rank;
  int exceptions = std::uncaught_exceptions();
};

GatheredParameters::GatheredParameters(const std::vector<at::Tensor>& parameters,
                                       std::optional<int> modifier_rank)
    : scope_(std::make_unique<Scope>()) {
  const zero::EngineCall call;
  const library::Process& all = library::process();
  if (modifier_rank && (*modifier_rank < 0 || *modifier_rank >= all.world.size)) {
    throw InputError("modifier_rank is {}, but the world has {} ranks", *modifier_rank, all.world.size);
  }
  scope_->modifier_rank = modifier_rank;
  try {
    for (const std::shared_ptr<library::Shards>& shards : all.shards) {
      // In the engine's order, so that each unit is gathered once.
      std::set<int> indices;
      for (const at::Tensor& tensor : parameters) {
        if (!tensor.has_storage()) continue;
        const auto found = shards->by_storage.find(tensor.storage().unsafeGetStorageImpl());
        if (found != shards->by_storage.end()) indices.insert(found->second);
      }
      std::vector<int>& held = scope_->held.emplace_back(shards, std::vector<int>()).second;
      for (const int index : indices) {
        shards->engine->hold(index);
        held.push_back(index);
      }
    }
    std::map<int, at::Tensor> unadopted;
    for (const at::Tensor& tensor : parameters) {
      if (const auto* storage = library::InitStorage::of(tensor))
        unadopted.try_emplace(storage->index(), tensor.variable_data());
    }
    for (const auto& [index, tensor] : unadopted) {
      library::InitStorage::of(tensor)->hold();
      scope_->unadopted.push_back(tensor);
    }
  } catch (const std::exception&) {
    abandon();
    throw;
  }
}

GatheredParameters::~GatheredParameters() noexcept(false) {
  if (!scope_) return;
  std::uncaught_exceptions() > scope_->exceptions ? abandon() : end();
}

void GatheredParameters::end() {
  const std::unique_ptr<Scope> scope = std::move(scope_);
  if (!scope) return;
  scope->release(/*keep_changes=*/true);
  // The others must not go on with the old values.
  if (scope->modifier_rank) barrier();
}

void GatheredParameters::abandon() {
  if (const std::unique_ptr<Scope> scope = std::move(scope_)) scope->release(/*keep_changes=*/false);
}

}  // namespace shardrun
