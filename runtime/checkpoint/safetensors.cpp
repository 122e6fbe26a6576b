#include "runtime/checkpoint/safetensors.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include <fcntl.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/base/input_limits.h"
#include "runtime/base/model_folder.h"
#include "runtime/checkpoint/limits.h"
#include "runtime/weights/strided.h"

namespace shardrun::checkpoint {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr std::int64_t kLengthBytes = 8;
/// The limit of the format's own implementation.
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;
/// Enough to tell what kind of file it is.
constexpr std::int64_t kStartBytes = 64;
constexpr std::size_t kConversionNumel = 1 << 18;

/// Says what the file is instead of `format`, if it is one of the usual mistakes.
[[noreturn]] void refuse_format(const File& file, std::string_view format) {
  const std::string start = file.first_bytes(kStartBytes);
  const auto what = [&]() -> std::string {
    if (start.empty()) return "is empty; download or copy it again";
    if (start.starts_with("version https://git-lfs")) {
      return "is a Git LFS pointer, not the weights; run `git lfs pull` in its repository";
    }
    if (weights::is_torch_file(start)) {
      return fmt::format("is a PyTorch pickle, not {}; load it with PyTorch and save it again", format);
    }
    if (start.starts_with("GGUF")) return fmt::format("is a GGUF file, not {}", format);
    if (start.starts_with("<")) return "is a web page, not the weights; download it again";
    return fmt::format("does not begin with a {} header; download or copy it again", format);
  };
  throw InputError("{} {}", file.path().string(), what());
}

std::string read_header(const File& file) {
  const std::int64_t size = file.size();
  const std::string start = file.first_bytes(kStartBytes);
  std::uint64_t length = 0;
  if (size > kLengthBytes) std::memcpy(&length, start.data(), kLengthBytes);
  if (length == 0 || start[kLengthBytes] != '{') refuse_format(file, "safetensors");
  if (length > kMaxHeaderBytes) {
    throw InputError("{} does not begin with a safetensors header of at most {} bytes, the format's limit",
                     file.path().string(), kMaxHeaderBytes);
  }
  if (std::cmp_greater(length, size - kLengthBytes)) {
    throw InputError(
        "{} is cut short: it has {} bytes, and its header alone takes {}; download or copy it again",
        file.path().string(), size, length + kLengthBytes);
  }
  std::string header(length, '\0');
  file.read_at(kLengthBytes, std::as_writable_bytes(std::span(header)));
  check_json_limits(header, "the header of " + file.path().string());
  return header;
}

bool is_list_of_sizes(const json& entry, const char* key) {
  const auto list = entry.find(key);
  return list != entry.end() && list->is_array() && std::ranges::all_of(*list, [](const json& size) {
           return size.is_number_unsigned() && size.get<std::uint64_t>() <= kMaxNumel;
         });
}

/// Returns the tensor and where it ends. Throws the reason alone.
std::pair<TensorInfo, std::int64_t> parse_tensor(const json& entry, std::int64_t data_offset) {
  if (!entry.contains("dtype") || !entry["dtype"].is_string()) throw Error("has no dtype");
  if (!is_list_of_sizes(entry, "shape")) throw Error("has no valid shape");
  if (!is_list_of_sizes(entry, "data_offsets") || entry["data_offsets"].size() != 2 ||
      entry["data_offsets"][0] > entry["data_offsets"][1]) {
    throw Error("has no valid data_offsets");
  }
  TensorInfo info{.dtype = entry["dtype"], .shape = entry["shape"], .numel = 1};
  for (const std::int64_t size : info.shape) {
    if (__builtin_mul_overflow(info.numel, size, &info.numel) || info.numel > kMaxNumel) {
      throw Error("has the impossible shape {}", info.shape);
    }
  }
  info.offset = data_offset + entry["data_offsets"][0].get<std::int64_t>();
  const std::int64_t end = data_offset + entry["data_offsets"][1].get<std::int64_t>();
  if (const auto type = find_float_type(info.dtype);
      type && end - info.offset != info.numel * element_bytes(*type)) {
    throw Error("is {} of shape {} but takes {} bytes", info.dtype, info.shape, end - info.offset);
  }
  return {std::move(info), end};
}

void check_range(const std::string& name, const TensorInfo& info, std::int64_t begin, std::size_t numel) {
  if (begin < 0 || begin > info.numel || std::cmp_greater(numel, info.numel - begin)) {
    throw Error("tensor {} has {} elements, so it lacks the {} from element {}", name, info.numel, numel,
                begin);
  }
}

void read_run(const File& file, FloatType type, std::int64_t offset, std::span<float> out) {
  if (type == FloatType::kF32) return file.read_at(offset, std::as_writable_bytes(out));
  const std::int64_t width = element_bytes(type);
  std::vector<std::byte> bytes;
  for (std::size_t done = 0; done < out.size(); done += kConversionNumel) {
    const std::span part = out.subspan(done, std::min(kConversionNumel, out.size() - done));
    bytes.resize(part.size() * width);
    file.read_at(offset + done * width, bytes);
    decode(type, bytes, part);
  }
}

/// As transformers does, it goes by the name.
std::shared_ptr<const TensorFile> open_tensors(const fs::path& path) {
  if (path.extension() == ".bin") return std::make_shared<const TorchReader>(path);
  return std::make_shared<const SafetensorsReader>(path);
}

bool has_entry(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

/// The file of weights or the index that transformers would choose; empty if there is none.
fs::path find_weights(const fs::path& folder) {
  for (const char* name :
       {kWeightsFile, kWeightsIndexFile, "pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (has_entry(folder / name)) return folder / name;
  }
  return {};
}

}  // namespace

// Without O_NONBLOCK, opening a pipe would wait for its writer.
TensorFile::TensorFile(const fs::path& path) : file_(open_input(path, O_NONBLOCK)) {
  if (!fs::is_regular_file(path)) throw InputError("{} is not a regular file", path.string());
}

TorchReader::TorchReader(const fs::path& path) : TensorFile(path) {
  if (!weights::is_torch_file(file_.first_bytes(kStartBytes))) refuse_format(file_, "PyTorch");
  tensors_ = weights::list_torch_file(file_);
}

SafetensorsReader::SafetensorsReader(const fs::path& path) : TensorFile(path) {
  const std::string text = read_header(file_);
  const json header = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) {
    throw InputError("{} has a header that is not valid JSON; download or copy it again", path.string());
  }
  const std::int64_t data_offset = kLengthBytes + std::ssize(text);
  std::map<std::pair<std::int64_t, std::int64_t>, int> extents;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    try {
      auto [info, end] = parse_tensor(entry, data_offset);
      if (end > info.offset) ++extents[{info.offset, end}];
      tensors_.emplace(name, std::move(info));
    } catch (const Error& error) {
      throw InputError("{} is damaged: tensor {} {}", path.string(), name, error.what());
    }
  }
  std::int64_t end = data_offset;
  for (const auto& [extent, count] : extents) {
    if (count > 1 || extent.first < end) {
      throw InputError("{} is damaged: two tensors share byte {}", path.string(), extent.first);
    }
    end = extent.second;
  }
  if (end > file_.size()) {
    throw InputError(
        "{} is cut short: it has {} bytes, and its header promises {}; download or copy it again",
        path.string(), file_.size(), end);
  }
}

void TensorFile::read(const std::string& name, std::int64_t begin, std::span<float> out) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) throw InputError("{} has no tensor {}", path().string(), name);
  const TensorInfo& info = found->second;
  const std::optional<FloatType> type = find_float_type(info.dtype);
  if (!type) {
    throw InputError(
        "tensor {} in {} is {}, and only F32, F16, BF16 and F64 can be trained; use unquantised weights",
        name, path().string(), info.dtype);
  }
  check_range(name, info, begin, out.size());
  const auto run = [&](std::int64_t first, std::span<float> values) {
    read_run(file_, *type, info.offset + first * element_bytes(*type), values);
  };
  info.strides.empty() ? run(begin, out) : weights::read_strided(info.shape, info.strides, begin, out, run);
}

bool ModelWeights::exist(const fs::path& folder) { return !find_weights(folder).empty(); }

ModelWeights::ModelWeights(const fs::path& folder) : folder_(folder) {
  const fs::path found = find_weights(folder);
  if (found.empty()) {
    throw InputError("{} has neither {} nor pytorch_model.bin, whole or in shards", folder.string(),
                     kWeightsFile);
  }
  if (found.extension() != ".json") {
    const std::shared_ptr<const TensorFile> file = open_tensors(found);
    for (const auto& [name, info] : file->tensors()) add(name, file);
    return;
  }
  std::map<std::string, std::shared_ptr<const TensorFile>> opened;
  for (const auto& [name, file_name] : read_weight_map(found)) {
    const fs::path relative = fs::path(file_name).lexically_normal();
    if (relative.empty() || relative.is_absolute() || *relative.begin() == "..") {
      throw InputError("{} puts {} in '{}', which is not a file in its folder", found.string(), name,
                       file_name);
    }
    auto& file = opened[file_name];
    if (!file) file = open_tensors(folder / relative);
    if (!file->tensors().contains(name)) {
      throw InputError("{} puts {} in {}, which has no such tensor", found.string(), name, file_name);
    }
    add(name, file);
  }
}

void ModelWeights::add(const std::string& name, const std::shared_ptr<const TensorFile>& file) {
  tensors_.emplace(name, file->tensors().at(name));
  files_.emplace(name, file);
}

void ModelWeights::read(const std::string& name, std::int64_t begin, std::span<float> out) const {
  const auto file = files_.find(name);
  if (file == files_.end()) throw InputError("the weights in {} have no tensor {}", folder_.string(), name);
  file->second->read(name, begin, out);
}

SafetensorsLayout::SafetensorsLayout(std::vector<ParameterShape> tensors, FloatType type,
                                     const std::set<std::string>& in_fp32) {
  std::ranges::stable_partition(tensors, [&](const auto& tensor) { return in_fp32.contains(tensor.name); });
  json header = {{"__metadata__", {{"format", "pt"}}}};
  std::int64_t data_bytes = 0;
  for (const ParameterShape& tensor : tensors) {
    const FloatType own_type = in_fp32.contains(tensor.name) ? FloatType::kF32 : type;
    const TensorInfo info{.dtype = std::string(safetensors_name(own_type)),
                          .shape = tensor.shape,
                          .numel = tensor.numel(),
                          .offset = data_bytes};
    if (!tensors_.emplace(tensor.name, info).second) throw Error("two tensors are named {}", tensor.name);
    data_bytes += info.numel * element_bytes(own_type);
    header[tensor.name] = {
        {"dtype", info.dtype}, {"shape", tensor.shape}, {"data_offsets", {info.offset, data_bytes}}};
  }
  std::string text = header.dump();
  // Readers that map the file want the data aligned.
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const std::uint64_t length = text.size();
  header_ = std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
  for (auto& [name, info] : tensors_) info.offset += std::ssize(header_);
  file_bytes_ = std::ssize(header_) + data_bytes;
}

void SafetensorsLayout::write(const File& file, const std::string& name, std::int64_t begin,
                              std::span<const float> values) const {
  const TensorInfo& info = tensors_.at(name);
  check_range(name, info, begin, values.size());
  const FloatType type = find_float_type(info.dtype).value_or(FloatType::kF32);
  const std::int64_t width = element_bytes(type);
  if (type == FloatType::kF32) return file.write_at(info.offset + begin * width, std::as_bytes(values));

  check_fit(type, values, name);
  std::vector<std::byte> bytes;
  for (std::size_t done = 0; done < values.size(); done += kConversionNumel) {
    const std::span part = values.subspan(done, std::min(kConversionNumel, values.size() - done));
    bytes.resize(part.size() * width);
    encode(type, part, bytes);
    file.write_at(info.offset + (begin + done) * width, bytes);
  }
}

}  // namespace shardrun::checkpoint
