# Each NAME stands for the file architectures/NAME.cpp, which defines `std::vector<Architecture> NAME()`.
set(families bert deberta distilbert gpt2 llama rnn roberta)

list(JOIN families "," functions)
set_source_files_properties(registry.cpp PROPERTIES COMPILE_DEFINITIONS "SHARDRUN_FAMILIES=${functions}")
list(TRANSFORM families REPLACE ".+" "architectures/\\0.cpp")

shardrun_library(models
  SOURCES
    ${families} architectures/bert_parts.cpp registry.cpp
    description.cpp initial_weights.cpp loss.cpp network.cpp origin.cpp remote_code.cpp rotation.cpp
    blueprint.cpp length_groups.cpp lora.cpp lora_modules.cpp lora_targets.cpp settings.cpp
    activation.cpp attention.cpp autograd.cpp block.cpp composition.cpp convolution.cpp
    disentangled_attention.cpp dropout.cpp fusion.cpp linear.cpp lookup.cpp matmuls.cpp norms.cpp
    recurrent.cpp rotary.cpp vocabulary.cpp
  PUBLIC shardrun::base shardrun::torch
  PRIVATE shardrun::checkpoint shardrun::ops shardrun::zero_access)
