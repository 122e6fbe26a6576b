#pragma once

#include <cstdint>
#include <vector>

#include "runtime/models/block.h"
#include "runtime/models/pretrained.h"

namespace shardrun::models {

/// `labelled` are the positions that predict a label, among the batch's rows x length.
Pass make_pass(const std::vector<Parameter>& parameters, const BuildOptions& options,
               const data::Batch& batch, const std::vector<std::int64_t>& labelled, bool training);

}  // namespace shardrun::models
