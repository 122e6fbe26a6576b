#include "runtime/models/block.h"
#include "runtime/models/projection.h"

namespace shardrun::models {
namespace {

class Vocabulary : public Block {
 public:
  struct Parameters {
    ParameterId weight = 0;
    std::optional<ParameterId> bias;
    bool tied = false;
  };

  Vocabulary(const Parameters& parameters, std::int64_t words) : parameters_(parameters), words_(words) {}

  at::Tensor forward(const at::Tensor& input, const Pass& pass) const override {
    return project_rows(input, pass[parameters_.weight], pass[parameters_.bias], /*transposed=*/false,
                        parameters_.tied ? pass.tied_gradient : nullptr);
  }

  Footprint footprint(Extent& extent) const override { return projection_footprint(extent, words_); }

 private:
  Parameters parameters_;
  std::int64_t words_;
};

}  // namespace

BlockPtr vocabulary_projection(Blueprint& blueprint, const std::string& name, const Table& words,
                               const VocabularyOptions& options) {
  const std::int64_t rows = words.options.rows;
  Vocabulary::Parameters parameters = {.weight = words.weight, .tied = options.tied};
  if (options.tied) {
    blueprint[words.weight].origin.tied_names.push_back(name + ".weight");
  } else {
    parameters.weight = table(blueprint, name, {.rows = rows, .width = words.options.width}).weight;
  }
  if (!options.bias_name.empty()) {
    parameters.bias = blueprint.add(
        {.parameter = {options.bias_name, {rows}}, .decays = false, .origin = options.bias_origin});
  }
  return std::make_shared<Vocabulary>(parameters, rows);
}

}  // namespace shardrun::models
