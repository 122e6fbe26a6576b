#pragma once

#include <string>

#include <ATen/core/Tensor.h>

/// For a binding to another language: shards parameters before there is an engine, as Python's zero.Init
/// does. See Note [Shards before an engine]. A C++ program uses placeholder() instead.
namespace shardrun::init_shards {

/// These enclose a block in which a model is built. Blocks nest, and every rank enters them.
void begin();
void end();
/// Whether a block is open, or engines have not yet taken all that one sharded.
bool active();

/// Shards the tensor's storage, with rank 0's values, if every rank now offers one of the same size and
/// `label`. Otherwise the tensor stays as it is. So does a kind of tensor that cannot be sharded.
void offer(const at::Tensor& tensor, const std::string& label);

/// Whether offer() has sharded the tensor's storage.
bool contains(const at::Tensor& tensor);
/// Whether it has, and the tensor is in a GatheredParameters scope.
bool is_held(const at::Tensor& tensor);

/// Gives the tensor memory on this rank for the rest of its life, so that a raw pointer to it stays valid.
void keep_whole(const at::Tensor& tensor);

}  // namespace shardrun::init_shards
