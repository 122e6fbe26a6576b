#pragma once

#include <filesystem>
#include <string_view>

#include "runtime/onnx/file/document.h"

// Everything here throws an InputError that says what is wrong, and leaves naming the file to the caller.

namespace shardrun::onnx {

/// Reads a model and leaves its large tensors on disk. It checks their sizes, and that any external data is
/// in the file's folder.
Document read_document(const std::filesystem::path& file);

/// Reads what write_skeleton() gave.
Document read_skeleton(std::string_view skeleton);

/// A file of one TensorProto.
TensorPtr read_tensor(const std::filesystem::path& file);

/// The names of the files of external data that a file refers to, relative to its folder. They need not
/// exist.
std::vector<std::string> external_files(const std::filesystem::path& file);

}  // namespace shardrun::onnx
