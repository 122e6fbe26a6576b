#include "runtime/optim/methods.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "kernels/optimizers/muon.h"
#include "runtime/base/text.h"
#include "runtime/config/hyperparameters.h"
#include "runtime/config/keys.h"
#include "runtime/optim/update.h"

namespace shardrun::optim {
namespace {

/// The threshold of bitsandbytes and torchao.
constexpr std::int64_t kLeastQuantisedNumel = 4096;

bool has_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](auto part) { return text.find(part) != std::string_view::npos; });
}

/// A parameter's name in lower case, with a dot at either end so that any whole part can be looked for.
struct DottedName {
  explicit DottedName(const std::string& name) : whole("." + lower_case(name) + ".") {
    const std::vector<std::string> parts = config::split(whole, ".");
    for (std::size_t i = std::max<std::size_t>(parts.size(), 2) - 2; i < parts.size(); ++i)
      own += parts[i] + ".";
  }

  bool is_embedding() const {
    return has_any(own, {"embed", "emb.", "embs.", ".emb_", ".wte.", ".wpe.", ".shared."}) ||
           whole == ".transformer.w.weight.";
  }
  bool is_bias_or_norm() const { return has_any(own, {"bias", "norm"}); }
  bool is_head() const { return has_any(whole, {"lm_head.", ".head.", "classifier.", ".score."}); }
  bool is_expert() const { return has_any(whole, {"expert", "moe."}); }

  std::string whole;
  /// Only the parameter's own name and its module's.
  std::string own = ".";
};

}  // namespace

Method method_for(const config::OptimizerConfig& config, const ParameterShape& parameter, bool in_head) {
  const Method method = config::optimizer_of(config.kind).method;
  if (method == Method::kElementwise) return method;
  const DottedName name(parameter.name);
  if (name.is_embedding()) return Method::kElementwise;
  if (method == Method::kQuantised)
    return parameter.numel() >= kLeastQuantisedNumel ? method : Method::kElementwise;
  const bool is_matrix = parameter.shape.size() == 2 || (parameter.shape.size() == 3 && name.is_expert());
  const bool is_hidden = !in_head && !name.is_head() && !name.is_bias_or_norm();
  return is_matrix && is_hidden && parameter.numel() > 0 ? method : Method::kElementwise;
}

std::vector<std::string> moment_names(const config::OptimizerConfig& config, Method method) {
  if (method == Method::kOrthogonal) return {std::string(kernels::Muon::kMatrixMoment)};
  return moment_names(config);
}

}  // namespace shardrun::optim
