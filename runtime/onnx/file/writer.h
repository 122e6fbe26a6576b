#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/onnx/file/document.h"

namespace shardrun::onnx {

/// The whole document but the values of its weights, each of which names its parameter instead.
std::string write_skeleton(const Document& document);

/// Where one weight's values go.
struct Slot {
  const Tensor* tensor = nullptr;
  std::int64_t offset = 0;
};

/// A file with room left for the weights, so that several processes can each fill in a part.
struct FileLayout {
  struct Piece {
    std::int64_t offset = 0;
    std::string bytes;
  };

  std::vector<Piece> pieces;
  std::int64_t bytes = 0;
  /// They point into the document. Their offsets are in the file of external data, if there is one.
  std::vector<Slot> slots;
  std::int64_t external_bytes = 0;
};

/// With a `data_file`, all weights go there; otherwise none do.
FileLayout lay_out(const Document& document, const std::string& data_file);

}  // namespace shardrun::onnx
