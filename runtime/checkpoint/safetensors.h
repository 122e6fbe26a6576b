#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "runtime/base/files.h"
#include "runtime/base/state.h"
#include "runtime/checkpoint/float_types.h"
#include "runtime/weights/torch_file.h"

namespace shardrun::checkpoint {

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kWeightsIndexFile = "model.safetensors.index.json";

using weights::TensorInfo;

/// One file of tensors. It is never mapped, so reading adds nothing to the process's resident memory.
class TensorFile {
 public:
  const std::filesystem::path& path() const { return file_.path(); }
  const std::map<std::string, TensorInfo>& tensors() const { return tensors_; }

  /// Elements [begin, begin + out.size()) of the flattened tensor. Safe from several threads. A tensor
  /// that is absent or not readable() is an InputError.
  void read(const std::string& name, std::int64_t begin, std::span<float> out) const;

 protected:
  explicit TensorFile(const std::filesystem::path& path);

  File file_;
  std::map<std::string, TensorInfo> tensors_;
};

/// These two check the file's description of its tensors against the file. They throw InputError.
struct SafetensorsReader : TensorFile {
  explicit SafetensorsReader(const std::filesystem::path& path);
};
struct TorchReader : TensorFile {
  explicit TorchReader(const std::filesystem::path& path);
};

/// The weights in a Hugging Face folder, whether one file or several under an index: safetensors,
/// or else pytorch_model.bin.
class ModelWeights {
 public:
  /// Whether the folder has any of those. A dangling link counts, so that it is reported, not ignored.
  static bool exist(const std::filesystem::path& folder);

  /// Throws InputError.
  explicit ModelWeights(const std::filesystem::path& folder);

  const std::map<std::string, TensorInfo>& tensors() const { return tensors_; }
  /// As TensorFile::read.
  void read(const std::string& name, std::int64_t begin, std::span<float> out) const;

 private:
  void add(const std::string& name, const std::shared_ptr<const TensorFile>& file);

  std::filesystem::path folder_;
  std::map<std::string, TensorInfo> tensors_;
  std::map<std::string, std::shared_ptr<const TensorFile>> files_;
};

/// Where everything goes in a file to be written, so that several processes can each fill in a part.
/// The tensors follow the header in the order given, with no gaps.
class SafetensorsLayout {
 public:
  /// The tensors named in `in_fp32` have that type, and come first so that they are aligned.
  SafetensorsLayout(std::vector<ParameterShape> tensors, FloatType type,
                    const std::set<std::string>& in_fp32 = {});

  /// The file's first bytes.
  const std::string& header() const { return header_; }
  std::int64_t file_bytes() const { return file_bytes_; }

  /// Rounds `values` to the tensor's type, and writes them from element `begin` of the tensor.
  void write(const File& file, const std::string& name, std::int64_t begin,
             std::span<const float> values) const;

 private:
  std::string header_;
  std::int64_t file_bytes_ = 0;
  std::map<std::string, TensorInfo> tensors_;
};

}  // namespace shardrun::checkpoint
