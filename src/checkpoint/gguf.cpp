#include "checkpoint/gguf.h"

#include <utility>

#include "checkpoint/gguf_file.h"
#include "checkpoint/model_file.h"

namespace sluice {
namespace {

std::string shard_suffix(int index, int count) {
  return fmt::format("-{:05}-of-{:05}.gguf", int64_t{index} + 1, count);
}

Contents read_shard(const std::string& stem, int index, int count) {
  const std::string path = stem + shard_suffix(index, count);
  require(is_listed(path), "shard {} of {} is missing: {}", index + 1, count, path);
  Contents shard = read_gguf_file(path);
  require(shard.settings.find<int>("split.no") == index && shard.settings.find<int>("split.count") == count,
          "{} is not shard {} of {}, as its name says", path, index + 1, count);
  return shard;
}

}  // namespace

Contents read_gguf(const std::filesystem::path& path) {
  Contents given = read_gguf_file(path);
  const int count = given.settings.get<int>("split.count", 1);
  if (count <= 1) return given;  // a merged file says 0

  std::string stem = path.string();
  const int given_index = given.settings.get<int>("split.no");
  const std::string suffix = shard_suffix(given_index, count);
  require(stem.ends_with(suffix), "{} is one of {} shards, so its name must end in {} for the others to be found", stem,
          count, suffix);
  stem.resize(stem.size() - suffix.size());

  Contents model = read_shard(stem, 0, count);  // the first has the settings
  for (int index = 1; index < count; ++index) {
    Contents shard = read_shard(stem, index, count);
    model.files.push_back(std::move(shard.files.front()));
    model.tensors.merge(shard.tensors);
    if (!shard.tensors.empty()) {
      fail("the tensor {} is in two shards of {}", shard.tensors.begin()->second.source_name, path.string());
    }
  }
  const auto expected = model.settings.get<int64_t>("split.tensors.count", std::ssize(model.tensors));
  require(std::ssize(model.tensors) == expected, "the shards of {} hold {} tensors, but should hold {}", path.string(),
          model.tensors.size(), expected);
  return model;
}

}  // namespace sluice
