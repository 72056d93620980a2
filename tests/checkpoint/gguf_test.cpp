#include <sys/stat.h>

#include <cstring>

#include "checkpoint/checkpoint.h"
#include "checkpoint/files.h"

namespace sluice::testing {
namespace {

using ::testing::ElementsAre;

float first_value(const Weight& weight) {
  float value = 0;
  std::memcpy(&value, weight.data, sizeof value);
  return value;
}

class Gguf : public ::testing::Test {
 protected:
  Checkpoint open(std::string_view bytes) const { return Checkpoint::open(folder_.write("model.gguf", bytes)); }

  void expect_refused(const std::string& bytes, const std::string& cause) const {
    EXPECT_THAT([&] { open(bytes); }, fails_with(cause));
  }

  // The usual file with `bytes` written over it, `offset` bytes after the name of its tensor "last".
  std::string patched(size_t offset, const std::string& bytes) const {
    std::string text = file_.bytes();
    return text.replace(text.find("last") + 4 + offset, bytes.size(), bytes);
  }

  TempFolder folder_;
  GgufFile file_{.settings = {{"general.architecture", gguf_text("llama")}},
                 .tensors = {{"first", filled({2, 3, 5}, 1)}, {"last", filled({32}, 2)}}};
};

TEST_F(Gguf, ReadsEveryTypeOfSetting) {
  file_.settings = {
      {"u8", pack(0, uint8_t{200})},
      {"i8", pack(1, int8_t{-100})},
      {"u16", pack(2, uint16_t{60000})},
      {"i16", pack(3, int16_t{-30000})},
      {"u32", pack(4, uint32_t{4000000000})},
      {"i32", gguf_int(-5)},
      {"f32", gguf_float(0.25)},
      {"bool", gguf_bool(true)},
      {"text", gguf_text("é")},
      {"u64", pack(10, ~uint64_t{0})},
      {"i64", pack(11, int64_t{-1} << 40)},
      {"f64", pack(12, 1e300)},
      {"integers", gguf_array(3, 2, pack(int16_t{-1}, int16_t{7}))},
      {"flags", gguf_array(7, 2, pack(true, false))},
      {"numbers", gguf_array(6, 2, pack(0.5F, -2.0F))},
      {"texts", gguf_array(8, 2, pack_text("") + pack_text("ab"))},
  };
  const Checkpoint checkpoint = open(file_.bytes());
  const Settings& settings = checkpoint.settings();
  EXPECT_EQ(settings.get<int>("u8"), 200);
  EXPECT_EQ(settings.get<int>("i8"), -100);
  EXPECT_EQ(settings.get<int>("u16"), 60000);
  EXPECT_EQ(settings.get<int>("i16"), -30000);
  EXPECT_EQ(settings.get<int64_t>("u32"), 4000000000);
  EXPECT_EQ(settings.get<int64_t>("i64"), int64_t{-1} << 40);
  EXPECT_EQ(settings.get<float>("i32"), -5);
  EXPECT_EQ(settings.get<float>("f32"), 0.25);
  EXPECT_TRUE(settings.get<bool>("bool"));
  EXPECT_EQ(settings.get<std::string>("text"), "é");
  EXPECT_THAT(settings.get<std::vector<int>>("integers"), ElementsAre(-1, 7));
  EXPECT_THAT(settings.get<std::vector<int>>("flags"), ElementsAre(1, 0));
  EXPECT_THAT(settings.get<std::vector<float>>("numbers"), ElementsAre(0.5, -2));
  EXPECT_THAT(settings.get<std::vector<std::string_view>>("texts"), ElementsAre("", "ab"));
  EXPECT_EQ(settings.get<int>("absent", 3), 3);

  EXPECT_THAT([&] { settings.get<int>("absent"); }, fails_with("lacks the setting absent"));
  for (const char* key : {"u32", "u64", "f32", "text", "integers"}) {
    EXPECT_THAT([&] { settings.find<int>(key); }, fails_with(std::string(key) + " is not a 32-bit integer"));
  }
  EXPECT_THAT([&] { settings.find<float>("f64"); }, fails_with("f64 is not a finite number"));
}

TEST(StoredStrings, AreRefusedIfTheirLengthsNoLongerFit) {
  const std::string bytes = pack_text("a") + pack_text("bc");
  for (size_t size = 0; size < bytes.size(); ++size) {
    Settings settings;
    settings.set("texts", StoredStrings{std::string_view(bytes).substr(0, size), 2});
    EXPECT_THAT([&] { settings.find<std::vector<std::string_view>>("texts"); }, fails_with("not an array of strings"));
  }
}

TEST_F(Gguf, FindsWeightsAtAnyAlignmentAndKeepsThemWhenMoved) {
  for (const int alignment : {8, 32, 4096}) {
    file_.alignment = alignment;
    file_.settings["general.alignment"] = gguf_int(alignment);
    std::optional<Checkpoint> opened = open(file_.bytes());
    const Weight first = weight_of(*opened, "first");
    const Checkpoint moved = *std::move(opened);
    opened = std::nullopt;
    EXPECT_EQ(first.rows, 6);
    EXPECT_EQ(first.columns, 5);
    EXPECT_EQ(first_value(first), 1);
    EXPECT_EQ(first_value(weight_of(moved, "last")), 2);
  }
}

TEST_F(Gguf, OpensAVocabularyAlone) {
  file_.tensors.clear();
  const Checkpoint checkpoint = open(file_.bytes());
  EXPECT_TRUE(checkpoint.tensors().empty());
  EXPECT_FALSE(checkpoint.is_folder());
  EXPECT_EQ(checkpoint.side_file("model.gguf"), std::nullopt);
}

TEST_F(Gguf, SaysWhatAFileIsInstead) {
  expect_refused("", "it is empty");
  expect_refused("<!DOCTYPE html>", "web page");
  expect_refused("version https://git-lfs.github.com/spec/v1\n", "git lfs pull");
  expect_refused(safetensors_file(file_.tensors), "pass the folder");
  expect_refused("just some text", "is not a GGUF file");
  expect_refused("GGUF" + pack(1), "version 1");
  expect_refused("GGUF" + pack(3 << 24), "big-endian");
  EXPECT_THAT([&] { Checkpoint::open(folder_.path() / "absent"); }, fails_with("No such file"));
  ASSERT_EQ(::mkfifo((folder_.path() / "pipe").c_str(), 0600), 0);
  EXPECT_THAT([&] { Checkpoint::open(folder_.path() / "pipe"); }, fails_with("not a regular file"));
}

TEST_F(Gguf, RefusesEveryTruncation) {
  const std::string whole = file_.bytes();
  for (size_t size = 4; size < whole.size(); ++size) expect_refused(whole.substr(0, size), "truncated");
}

TEST_F(Gguf, RefusesHostileCounts) {
  constexpr uint64_t kHuge = ~uint64_t{0};
  expect_refused("GGUF" + pack(3, kHuge, uint64_t{0}), "claims 18446744073709551615 tensors");
  expect_refused("GGUF" + pack(3, uint64_t{0}, kHuge), "claims 18446744073709551615 settings");
  expect_refused("GGUF" + pack(3, uint64_t{0}, uint64_t{1}, kHuge), "bytes for a string");
  const auto with_setting = [](const std::string& key, const std::string& value) {
    return GgufFile{{{key, value}}}.bytes();
  };
  expect_refused(with_setting("line\nbreak", gguf_array(0, uint64_t{1} << 40, "")), "elements for line?break");
  expect_refused(with_setting("key", gguf_array(8, 1, pack(kHuge))), "past the end");
  expect_refused(with_setting("key", gguf_array(9, 1, gguf_array(0, 0, ""))), "value type 9");
  expect_refused(with_setting("key", pack(13)), "value type 13");
  for (const int alignment : {0, -32, 48}) {
    expect_refused(with_setting("general.alignment", gguf_int(alignment)), "not a power of two");
  }
}

TEST_F(Gguf, RefusesHostileTensors) {
  constexpr size_t kRank = 0, kColumns = 4, kType = 12, kOffset = 16;
  expect_refused(patched(kRank, pack(5)), "5 dimensions");
  expect_refused(patched(kColumns, pack(uint64_t{0})), "a dimension of 0");
  expect_refused(patched(kColumns, pack(uint64_t{1} << 62)), "a dimension of");
  expect_refused(patched(kColumns, pack(uint64_t{1} << 40)), "truncated");
  expect_refused(patched(kType, pack(12)), "not whole Q4_K blocks");
  expect_refused(patched(kOffset, pack(uint64_t{32})), "does not start where");
  expect_refused(patched(kOffset, pack(~uint64_t{31})), "does not start where");
  file_.tensors["last"].shape = {1 << 30, 1 << 30, 16};  // 2^64
  expect_refused(file_.bytes(), "a dimension of");
}

TEST_F(Gguf, RefusesTypesByNameOnlyWhenTheyAreNeeded) {
  file_.tensors["odd"] = {{1, 256}, std::string(292, 0), 15};
  file_.tensors["new"] = {{1, 256}, std::string(7, 0), 142};
  const Checkpoint checkpoint = open(file_.bytes());
  EXPECT_EQ(first_value(weight_of(checkpoint, "last")), 2);
  EXPECT_THAT([&] { weight_of(checkpoint, "odd"); }, fails_with("Q8_K (odd); sluice runs only F32, F16"));
  EXPECT_THAT([&] { require_known_formats(checkpoint.tensors()); }, fails_with("unknown type 142 (new), Q8_K (odd)"));
}

class SplitGguf : public Gguf {
 protected:
  SplitGguf() {
    for (int index = 0; index < 3; ++index) {
      shards_.push_back({.settings = {{"split.no", gguf_int(index)},
                                      {"split.count", gguf_int(3)},
                                      {"split.tensors.count", gguf_int(3)}},
                         .tensors = {{std::to_string(index), filled({3}, static_cast<float>(index))}}});
    }
    shards_[0].settings["general.name"] = gguf_text("split");
  }

  static std::string name(int number) { return fmt::format("my model-0000{}-of-00003.gguf", number); }

  void write() const {
    for (int index = 0; index < 3; ++index) folder_.write(name(index + 1), shards_[index].bytes());
  }

  Checkpoint open_shard(int number) const { return Checkpoint::open(folder_.path() / name(number)); }

  std::vector<GgufFile> shards_;
};

TEST_F(SplitGguf, OpensFromAnyShardAndThroughLinks) {
  write();
  std::filesystem::rename(folder_.path() / name(3), folder_.path() / "blob");
  std::filesystem::create_symlink("blob", folder_.path() / name(3));
  for (const int number : {1, 2, 3}) {
    const Checkpoint checkpoint = open_shard(number);
    EXPECT_EQ(checkpoint.settings().get<std::string>("general.name"), "split");
    for (const int index : {0, 1, 2}) EXPECT_EQ(first_value(weight_of(checkpoint, std::to_string(index))), index);
  }
}

TEST_F(SplitGguf, NamesAMissingShard) {
  write();
  std::filesystem::remove(folder_.path() / name(2));
  EXPECT_THAT([&] { open_shard(3); }, fails_with("shard 2 of 3 is missing: " + (folder_.path() / name(2)).string()));
}

TEST_F(SplitGguf, ExplainsConcatenationAndRenaming) {
  expect_refused(shards_[0].bytes() + shards_[1].bytes() + shards_[2].bytes(), "must not be concatenated");
  expect_refused(shards_[1].bytes(), "must end in -00002-of-00003.gguf");
  shards_[0].tensors.clear();
  expect_refused(shards_[0].bytes() + shards_[1].bytes(), "must not be concatenated");
}

TEST_F(SplitGguf, RefusesShardsThatDoNotBelongTogether) {
  shards_[2].tensors = shards_[1].tensors;
  write();
  EXPECT_THAT([&] { open_shard(1); }, fails_with("in two shards"));
  shards_[2].tensors.clear();
  write();
  EXPECT_THAT([&] { open_shard(1); }, fails_with("hold 2 tensors, but should hold 3"));
  shards_[2] = shards_[1];
  write();
  EXPECT_THAT([&] { open_shard(1); }, fails_with("is not shard 3 of 3"));
}

}  // namespace
}  // namespace sluice::testing
