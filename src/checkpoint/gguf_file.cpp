#include "checkpoint/gguf_file.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <utility>

#include "base/arithmetic.h"
#include "checkpoint/model_file.h"
#include "checkpoint/printable.h"

namespace sluice {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kMagic = "GGUF";
constexpr int kDefaultAlignment = 32;
constexpr uint32_t kMaxDimensions = 4;
constexpr uint64_t kMaxNameBytes = 65535;

// Each is far above any real model's, and keeps a corrupt count in a large file from becoming a large allocation.
constexpr uint64_t kMaxSettings = 1 << 16;
constexpr uint64_t kMaxTensors = 1 << 18;
constexpr uint64_t kMaxElements = 1 << 23;   // of all arrays together
constexpr uint64_t kMaxTextBytes = 1 << 27;  // of all that is copied

struct TensorType {
  uint32_t id;
  std::string_view name;
  int block_weights;
  int block_bytes;
  std::optional<Format> format;
};

// Types that sluice can name and measure, but not decode.
constexpr auto kOtherTypes = std::to_array<TensorType>({
    {15, "Q8_K", 256, 292},
    {24, "I8", 1, 1},
    {25, "I16", 1, 2},
    {26, "I32", 1, 4},
    {27, "I64", 1, 8},
    {28, "F64", 1, 8},
});

std::optional<TensorType> find_type(uint32_t id) {
  for (const FormatTraits& known : all_formats()) {
    if (known.gguf_type == id) return TensorType{id, known.name, known.block_weights, known.block_bytes, known.format};
  }
  const auto* other = std::ranges::find(kOtherTypes, id, &TensorType::id);
  return other == kOtherTypes.end() ? std::nullopt : std::optional(*other);
}

enum class ValueType : uint32_t { U8, I8, U16, I16, U32, I32, F32, Bool, String, Array, U64, I64, F64 };

// Says what a file is instead, since a wrong download is the usual cause.
std::string_view other_kind(std::string_view start) {
  if (start.empty()) return ": it is empty";
  if (start.starts_with('<')) return ": it looks like a web page; download the file itself";
  if (start.starts_with("PK")) return ": it is a zip archive or a PyTorch file";
  if (start.starts_with("tjgg") || start.starts_with("lmgg")) return ": it has the older GGML format";
  if (start.starts_with('{') || (start.size() > 8 && start[8] == '{')) {
    return "; for a Hugging Face model, pass the folder that holds config.json";
  }
  return "";
}

class Parser {
 public:
  Parser(const MappedFile& file, std::string path) : file_(file.text()), path_(std::move(path)) {}

  void parse(Settings& settings, Tensors& tensors) {
    read_version();
    const uint64_t tensor_count = read_count(kMaxTensors, "tensors");
    const uint64_t setting_count = read_count(kMaxSettings, "settings");
    for (uint64_t i = 0; i < setting_count; ++i) {
      std::string key = read_text(kMaxNameBytes);
      if (settings.contains(key)) corrupt(fmt::format("it has the setting {} twice", printable(key)));
      Settings::Entry entry = read_entry(key);
      settings.set(std::move(key), std::move(entry));
    }
    std::vector<Extent> extents;
    for (uint64_t i = 0; i < tensor_count; ++i) extents.push_back(read_tensor(tensors));

    const int alignment = settings.get<int>("general.alignment", kDefaultAlignment);
    if (alignment <= 0 || !std::has_single_bit(static_cast<unsigned>(alignment))) {
      corrupt(fmt::format("general.alignment is {}, not a power of two", alignment));
    }
    const uint64_t end = place(extents, alignment);
    const std::string_view after = file_.substr(end, alignment + kMagic.size());
    require(settings.get<int>("split.count", 1) <= 1 || after.find(kMagic) == std::string_view::npos,
            "{} is several shards joined into one file; shards must not be concatenated, so keep them as separate "
            "files and pass any one",
            path_);
  }

 private:
  struct Extent {
    Tensor* tensor;
    uint64_t offset;
    uint64_t bytes;  // 0 if the type is unknown
  };

  [[noreturn]] void corrupt(std::string_view cause) const { fail("{} is corrupt: {}", path_, cause); }

  std::string_view take(uint64_t bytes) {
    if (bytes > file_.size() - at_) fail("{} is truncated or corrupt: its header runs past the end of the file", path_);
    return file_.substr(std::exchange(at_, at_ + bytes), bytes);
  }

  template <class T>
  T read() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  uint64_t read_count(uint64_t limit, std::string_view what) {
    const auto count = read<uint64_t>();
    if (count > limit) corrupt(fmt::format("it claims {} {}", count, what));
    return count;
  }

  std::string read_text(uint64_t limit) {
    const std::string_view text = take(read_count(std::min(limit, text_bytes_left_), "bytes for a string"));
    text_bytes_left_ -= text.size();
    return std::string(text);
  }

  void read_version() {
    require(file_.starts_with(kMagic), "{} is not a GGUF file{}", path_, other_kind(file_));
    take(kMagic.size());
    const auto version = read<uint32_t>();
    require(version != 2U << 24 && version != 3U << 24, "{} is big-endian; sluice reads little-endian GGUF", path_);
    require(version == 2 || version == 3, "{} has GGUF version {}; sluice reads versions 2 and 3", path_, version);
  }

  int64_t read_integer(ValueType type, std::string_view key) {
    switch (type) {
      case ValueType::Bool:
      case ValueType::U8: return read<uint8_t>();
      case ValueType::I8: return read<int8_t>();
      case ValueType::U16: return read<uint16_t>();
      case ValueType::I16: return read<int16_t>();
      case ValueType::U32: return read<uint32_t>();
      case ValueType::I32: return read<int32_t>();
      case ValueType::I64: return read<int64_t>();
      // Saturated, so that a hash is no error, and a size is still out of range.
      case ValueType::U64:
        return static_cast<int64_t>(std::min<uint64_t>(read<uint64_t>(), std::numeric_limits<int64_t>::max()));
      default:
        corrupt(fmt::format("the setting {} has the value type {}", printable(key), static_cast<uint32_t>(type)));
    }
  }

  Settings::Entry read_entry(std::string_view key) {
    switch (const auto type = read<ValueType>()) {
      case ValueType::Bool: return read<uint8_t>() != 0;
      case ValueType::F32: return double{read<float>()};
      case ValueType::F64: return read<double>();
      case ValueType::String: return read_text(kMaxTextBytes);
      case ValueType::Array: return read_array(key);
      default: return read_integer(type, key);
    }
  }

  Settings::Entry read_array(std::string_view key) {
    const auto type = read<ValueType>();
    const uint64_t count = read_count(elements_left_, fmt::format("elements for {}", printable(key)));
    elements_left_ -= count;
    const auto collect = [count](auto read_element) {
      std::vector<decltype(read_element())> elements;  // grows only as far as the file goes
      while (elements.size() < count) elements.push_back(read_element());
      return elements;
    };
    switch (type) {
      case ValueType::F32: return collect([this] { return read<float>(); });
      case ValueType::F64: return collect([this] { return static_cast<float>(read<double>()); });
      case ValueType::String: return read_strings(count);
      default: return collect([&] { return read_integer(type, key); });
    }
  }

  StoredStrings read_strings(uint64_t count) {
    const uint64_t start = at_;
    for (uint64_t i = 0; i < count; ++i) take(read<uint64_t>());
    return {file_.substr(start, at_ - start), count};
  }

  Extent read_tensor(Tensors& tensors) {
    const auto [entry, is_new] = tensors.try_emplace(read_text(kMaxNameBytes));
    const std::string name = printable(entry->first);
    if (!is_new) corrupt(fmt::format("it has the tensor {} twice", name));
    Tensor& tensor = entry->second;
    tensor.source_name = name;

    const auto dimensions = read<uint32_t>();
    if (dimensions > kMaxDimensions) corrupt(fmt::format("the tensor {} has {} dimensions", name, dimensions));
    for (uint32_t i = 0; i < dimensions; ++i) {
      const auto size = read<uint64_t>();
      if (!tensor.add_dimension(size, i == 0)) corrupt(fmt::format("the tensor {} has a dimension of {}", name, size));
    }

    const auto type_id = read<uint32_t>();
    const auto offset = read<uint64_t>();
    const std::optional<TensorType> type = find_type(type_id);
    if (!type) {
      tensor.type = fmt::format("unknown type {}", type_id);
      return {&tensor, offset, 0};
    }
    if (tensor.columns % type->block_weights != 0) {
      corrupt(
          fmt::format("the tensor {} has rows of {}, which are not whole {} blocks", name, tensor.columns, type->name));
    }
    tensor.type = type->name;
    tensor.format = type->format;
    return {&tensor, offset,
            static_cast<uint64_t>(tensor.rows * (tensor.columns / type->block_weights) * type->block_bytes)};
  }

  // Points each tensor at its bytes, and returns where the last one ends. Tensors follow each other without gaps,
  // which is what exposes a corrupt shape, type or offset.
  uint64_t place(std::vector<Extent>& extents, int alignment) const {
    const uint64_t start = round_up(at_, alignment);
    std::ranges::sort(extents, {}, &Extent::offset);
    uint64_t end = at_;
    bool end_is_known = true;
    for (const auto& [tensor, offset, bytes] : extents) {
      const uint64_t expected = round_up(end, alignment) - start;
      if (offset < expected || (end_is_known && offset != expected)) {
        corrupt(fmt::format("the tensor {} does not start where the one before it ends", tensor->source_name));
      }
      require(offset <= file_.size() && start + offset + bytes <= file_.size(),
              "{} is truncated: it ends after {} bytes, before the end of the tensor {}; download it again", path_,
              file_.size(), tensor->source_name);
      tensor->data = reinterpret_cast<const std::byte*>(file_.data() + start + offset);
      end = start + offset + bytes;
      end_is_known = bytes != 0;
    }
    return end;
  }

  std::string_view file_;
  std::string path_;
  uint64_t at_ = 0;
  uint64_t elements_left_ = kMaxElements;
  uint64_t text_bytes_left_ = kMaxTextBytes;
};

}  // namespace

Contents read_gguf_file(const std::filesystem::path& path) {
  Contents contents;
  Parser(contents.files.emplace_back(map_model_file(path)), path.string()).parse(contents.settings, contents.tensors);
  return contents;
}

}  // namespace sluice
