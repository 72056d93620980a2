#include "checkpoint/safetensors.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>

#include "checkpoint/json.h"
#include "checkpoint/model_file.h"
#include "checkpoint/printable.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

bool is_sizes(const json& value) {
  return value.is_array() &&
         std::all_of(value.begin(), value.end(), [](const json& size) { return size.is_number_unsigned(); });
}

// Null if `object` lacks the key or is no object.
const json& member(const json& object, const char* key) {
  static const json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

Tensor read_tensor(const std::string& name, const json& entry, std::span<const std::byte> data, std::string_view path) {
  Tensor tensor{.source_name = printable(name)};
  const json& type = member(entry, "dtype");
  const json& shape = member(entry, "shape");
  const json& offsets = member(entry, "data_offsets");
  require(type.is_string() && is_sizes(shape) && is_sizes(offsets) && offsets.size() == 2,
          "{} is corrupt: the tensor {} lacks a valid dtype, shape or data_offsets", path, tensor.source_name);
  for (size_t i = 0; i < shape.size(); ++i) {
    const auto size = shape[i].get<uint64_t>();
    require(tensor.add_dimension(size, i + 1 == shape.size()), "{} is corrupt: the tensor {} has a dimension of {}",
            path, tensor.source_name, size);
  }

  tensor.type = printable(type.get_ref<const std::string&>());
  for (const Format format : {Format::F32, Format::F16, Format::BF16}) {
    if (traits(format).name == tensor.type) tensor.format = format;
  }
  const auto begin = offsets[0].get<uint64_t>();
  const auto end = offsets[1].get<uint64_t>();
  const int64_t elements = tensor.rows * tensor.columns;
  const int integer_bytes = tensor.type == "I64" ? 8 : tensor.type == "I32" ? 4 : 1;
  const bool is_sized = tensor.format || tensor.type == "U8" || tensor.type == "F8_E4M3" || integer_bytes > 1;
  const int64_t bytes = tensor.format ? stored_bytes(*tensor.format, elements) : elements * integer_bytes;
  require(begin <= end && (!is_sized || std::cmp_equal(end - begin, bytes)),
          "{} is corrupt: the size of the tensor {} does not match its shape", path, tensor.source_name);
  require(end <= data.size(), "{} is truncated: it ends before the end of the tensor {}; download it again", path,
          tensor.source_name);
  tensor.data = data.data() + begin;
  return tensor;
}

void require_disjoint(const Tensors& tensors, std::string_view path) {
  std::map<const std::byte*, const Tensor*> by_address;
  for (const auto& [name, tensor] : tensors) {
    require(!tensor.format || by_address.emplace(tensor.data, &tensor).second,
            "{} is corrupt: the tensor {} overlaps another", path, tensor.source_name);
  }
  const std::byte* end = nullptr;
  for (const auto& [start, tensor] : by_address) {
    require(end == nullptr || start >= end, "{} is corrupt: the tensor {} overlaps another", path, tensor->source_name);
    end = start + stored_bytes(*tensor->format, tensor->rows * tensor->columns);
  }
}

void add_file(const fs::path& file_path, Contents& contents) {
  const std::string path = file_path.string();
  const MappedFile& file = contents.files.emplace_back(map_model_file(file_path));
  uint64_t header_bytes = 0;
  require(file.text().size() > sizeof header_bytes && file.text()[sizeof header_bytes] == '{',
          "{} is truncated, or is not a safetensors file", path);
  std::memcpy(&header_bytes, file.text().data(), sizeof header_bytes);
  require(header_bytes <= file.text().size() - sizeof header_bytes,
          "{} is truncated or corrupt: its header runs past the end of the file", path);

  const json header = parse_json_object(file.text().substr(sizeof header_bytes, header_bytes), "the header of " + path);
  const std::span<const std::byte> data = file.bytes().subspan(sizeof header_bytes + header_bytes);
  Tensors tensors;
  for (const auto& item : header.items()) {
    if (item.key() != "__metadata__") tensors.emplace(item.key(), read_tensor(item.key(), item.value(), data, path));
  }
  require_disjoint(tensors, path);
  contents.tensors.merge(tensors);
  if (!tensors.empty()) fail("the tensor {} of {} is in another shard too", tensors.begin()->second.source_name, path);
}

void add_shards(const fs::path& index_path, Contents& contents) {
  const json index = parse_json_object(map_model_file(index_path).text(), index_path.string());
  const json& weight_map = member(index, "weight_map");
  require(weight_map.is_object(), "{} has no weight_map", index_path.string());
  std::set<std::string> shards;
  for (const json& shard : weight_map) {
    require(shard.is_string(), "{} has a weight_map entry that is not a file name", index_path.string());
    shards.insert(shard.get<std::string>());
  }
  for (const std::string& shard : shards) {
    require(std::ranges::none_of(shard, [](unsigned char c) { return c < ' ' || c == '/'; }),
            "{} lists {}, which is not the name of a file beside it", index_path.string(), printable(shard));
    const fs::path path = index_path.parent_path() / shard;
    require(is_listed(path), "a shard is missing: {}", path.string());
    add_file(path, contents);
  }
}

}  // namespace

Contents read_safetensors(const fs::path& folder) {
  Contents contents;
  if (const fs::path whole = folder / "model.safetensors"; is_listed(whole)) {
    add_file(whole, contents);
  } else if (const fs::path index = folder / "model.safetensors.index.json"; is_listed(index)) {
    add_shards(index, contents);
  }
  return contents;
}

}  // namespace sluice
