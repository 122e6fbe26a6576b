#include "runtime/checkpoint/manifest.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include <fnmatch.h>
#include <nlohmann/json.hpp>

#include "runtime/base/files.h"
#include "runtime/base/input_limits.h"
#include "runtime/checkpoint/checksum.h"
#include "runtime/checkpoint/limits.h"

namespace shardrun::checkpoint {
namespace {

using nlohmann::json;

constexpr const char* kFormatName = "shardrun-checkpoint";

/// The first line holds the checksum of all the bytes after it. Every version must keep this, or
/// older programs could not tell a newer manifest from a damaged one.
std::string first_line(std::string_view rest) {
  return fmt::format("{{\"checksum\": \"{}\",\n", checksum_of(rest));
}

std::string dump(const json& value) { return value.dump(-1, ' ', false, json::error_handler_t::replace); }

/// JSON has no infinities or NaN, and a diverged run's loss sum is one.
json from_double(double value) { return std::isfinite(value) ? json(value) : json(fmt::format("{}", value)); }

double to_double(const json& value) {
  return value.is_string() ? std::strtod(value.get<std::string>().c_str(), nullptr) : value.get<double>();
}

/// The library would cast a negative number, a fraction or 1e300 without a word.
template <typename Integer = std::int64_t>
Integer to_count(const json& value) {
  constexpr auto kMost = std::min<std::uint64_t>(kMaxNumel, std::numeric_limits<Integer>::max());
  if (value.is_number_unsigned() && value.get<std::uint64_t>() <= kMost) return value.get<Integer>();
  throw Error("{} is malformed (it has {:.40} where a count belongs)", kManifestFile, dump(value));
}

ParameterShape to_parameter(const json& tensor) {
  ParameterShape parameter{.name = tensor.at("name")};
  std::int64_t numel = 1;
  for (const json& size : tensor.at("shape")) {
    if (__builtin_mul_overflow(numel, parameter.shape.emplace_back(to_count(size)), &numel) ||
        numel > kMaxNumel) {
      throw Error("{} gives {} an impossible shape", kManifestFile, parameter.name);
    }
  }
  return parameter;
}

json from_file(const FileRecord& file) {
  json ranges = json::array();
  for (const StateRange& range : file.ranges)
    ranges.push_back({range.parameter, range.slot, range.begin, range.numel});
  return {
      {"name", file.name}, {"bytes", file.bytes}, {"checksum", file.checksum}, {"ranges", std::move(ranges)}};
}

FileRecord to_file(const json& entry) {
  FileRecord file{
      .name = entry.at("name"), .bytes = to_count(entry.at("bytes")), .checksum = entry.at("checksum")};
  // No part of it may be hidden, which also rules out "..".
  if (file.name.empty() || file.name.starts_with('/') || ('/' + file.name).find("/.") != std::string::npos ||
      std::ranges::count(file.name, '/') > 1 || file.name.find('\0') != std::string::npos) {
    throw Error("{} lists '{}', which is not the name of a file beside it", kManifestFile, file.name);
  }
  for (const json& range : entry.at("ranges")) {
    file.ranges.push_back({.parameter = range.at(0),
                           .slot = range.at(1),
                           .begin = to_count(range.at(2)),
                           .numel = to_count(range.at(3))});
  }
  return file;
}

json from_manifest(const Manifest& manifest) {
  json document = {{"format", kFormatName},
                   {"version", kFormatVersion},
                   {"step", manifest.step},
                   {"temporary", manifest.temporary},
                   {"global_batch", manifest.global_batch},
                   {"applied_steps", manifest.applied_steps},
                   {"skipped_steps", manifest.skipped_steps},
                   {"skipped_in_a_row", manifest.skipped_in_a_row},
                   {"loss_scale", nullptr},
                   {"run", manifest.run},
                   {"values", json::object()},
                   {"tensors", json::array()},
                   {"files", json::array()}};
  if (manifest.moments_dropped) document["moments_dropped"] = true;
  if (const auto& scale = manifest.loss_scale) {
    document["loss_scale"] = {
        {"scale", from_double(scale->scale)}, {"credit", scale->credit}, {"clean_steps", scale->clean_steps}};
  }
  for (const auto& [name, value] : manifest.values) document["values"][name] = from_double(value);
  for (const TensorRecord& tensor : manifest.tensors) {
    document["tensors"].push_back({{"name", tensor.parameter.name},
                                   {"shape", tensor.parameter.shape},
                                   {"slots", tensor.slots},
                                   {"updates", tensor.updates}});
  }
  for (const FileRecord& file : manifest.files) document["files"].push_back(from_file(file));
  return document;
}

Manifest to_manifest(const json& document) {
  Manifest manifest{.step = to_count(document.at("step")),
                    .temporary = document.at("temporary"),
                    .moments_dropped = document.value("moments_dropped", false),
                    .global_batch = to_count(document.at("global_batch")),
                    .applied_steps = to_count(document.at("applied_steps")),
                    .skipped_steps = to_count(document.at("skipped_steps")),
                    .skipped_in_a_row = to_count(document.at("skipped_in_a_row")),
                    .run = document.at("run")};
  if (const json& scale = document.at("loss_scale"); !scale.is_null()) {
    manifest.loss_scale = {.scale = to_double(scale.at("scale")),
                           .credit = to_count<int>(scale.at("credit")),
                           .clean_steps = to_count(scale.at("clean_steps"))};
  }
  for (const auto& [name, value] : document.at("values").items()) manifest.values[name] = to_double(value);
  for (const json& tensor : document.at("tensors")) {
    manifest.tensors.push_back({.parameter = to_parameter(tensor),
                                .slots = tensor.at("slots"),
                                .updates = to_count(tensor.at("updates"))});
  }
  for (const json& file : document.at("files")) manifest.files.push_back(to_file(file));
  return manifest;
}

/// A line for each key, and for each item of a list, so that `less` and `grep` are of use.
std::string lay_out(const json& document) {
  std::string text;
  for (const auto& [key, value] : document.items()) {
    text += fmt::format("{}\"{}\": ", text.empty() ? "" : ",\n", key);
    if (!value.is_array() || value.empty()) {
      text += dump(value);
      continue;
    }
    for (const json& item : value) text += (&item == &value.front() ? "[\n  " : ",\n  ") + dump(item);
    text += "\n]";
  }
  return text + "\n}\n";
}

}  // namespace

std::string shard_name(int rank, int world_size) {
  return fmt::format("shard-{:05}-of-{:05}.safetensors", rank, world_size);
}

std::string moments_name(int rank, int world_size) {
  return fmt::format("shard-{:05}-of-{:05}-moments.safetensors", rank, world_size);
}

bool is_moments_name(const std::string& name) {
  return is_shard_name(name) && name.ends_with("-moments.safetensors");
}

bool is_shard_name(const std::string& name) {
  return ::fnmatch("shard-[0-9]*-of-[0-9]*.safetensors", name.c_str(), 0) == 0;
}

std::string tensor_name(const StateRange& range) {
  return fmt::format("{}/{}@{}", range.slot, range.parameter, range.begin);
}

void check_coverage(const Manifest& manifest) {
  using Extents = std::vector<std::pair<std::int64_t, std::int64_t>>;
  std::map<std::pair<std::string, std::string>, Extents> held;
  for (const FileRecord& file : manifest.files) {
    for (const StateRange& range : file.ranges)
      held[{range.parameter, range.slot}].emplace_back(range.begin, range.numel);
  }
  for (const TensorRecord& tensor : manifest.tensors) {
    for (const std::string& slot : tensor.slots) {
      Extents extents = std::move(held[{tensor.parameter.name, slot}]);
      held.erase({tensor.parameter.name, slot});
      std::ranges::sort(extents);
      extents.emplace_back(tensor.parameter.numel(), 0);
      std::int64_t end = 0;
      for (const auto& [begin, numel] : extents) {
        if (begin != end) {
          throw Error("the shards {} element {} of {}'s {}", begin > end ? "lack" : "repeat or overrun",
                      std::min(begin, end), tensor.parameter.name, slot);
        }
        end += numel;
      }
    }
  }
  if (!held.empty()) {
    const auto& [parameter, slot] = held.begin()->first;
    throw Error("the shards hold {}'s {}, which is not part of the model's state", parameter, slot);
  }
}

std::string to_text(const Manifest& manifest) {
  const std::string rest = lay_out(from_manifest(manifest));
  std::string text = first_line(rest) + rest;
  if (text.size() > kMaxWholeFileBytes) throw Error("{} would be too large to read again", kManifestFile);
  return text;
}

Manifest read_manifest(const std::filesystem::path& checkpoint) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(checkpoint / kManifestFile, ignored))
    throw Error("{} is missing", kManifestFile);
  const std::string text = read_file(checkpoint / kManifestFile, kMaxWholeFileBytes);
  if (!text.starts_with(first_line(std::string_view(text).substr(text.find('\n') + 1)))) {
    throw Error("{} does not match its checksum", kManifestFile);
  }
  check_json_limits(text, kManifestFile, /*max_values=*/kMaxWholeFileBytes / 8);
  try {
    const json document = json::parse(text);
    if (document.at("format") != kFormatName) throw Error("{} is not a checkpoint's", kManifestFile);
    if (const int version = to_count<int>(document.at("version")); version > kFormatVersion) {
      throw NewerFormatError(
          "{} is in checkpoint format version {}, and this shardrun reads up to version {}; "
          "use the shardrun that wrote it, or a later one",
          checkpoint.string(), version, kFormatVersion);
    }
    Manifest manifest = to_manifest(document);
    check_coverage(manifest);
    return manifest;
  } catch (const json::exception& error) {
    throw Error("{} is malformed ({})", kManifestFile, error.what());
  }
}

std::string to_text(const std::vector<FileRecord>& files) {
  json list = json::array();
  for (const FileRecord& file : files) list.push_back(from_file(file));
  return dump(list);
}

std::vector<FileRecord> parse_file_records(std::string_view text) {
  std::vector<FileRecord> files;
  for (const json& file : json::parse(text)) files.push_back(to_file(file));
  return files;
}

}  // namespace shardrun::checkpoint
