#include "checkpoint/checkpoint.h"
#include "checkpoint/files.h"

namespace sluice::testing {
namespace {

class Folder : public ::testing::Test {
 protected:
  Folder() { folder_.write("config.json", R"({"model_type": "llama"})"); }

  Checkpoint open() const { return Checkpoint::open(folder_.path()); }

  void expect_refused(const std::string& name, const std::string& bytes, const std::string& cause) const {
    folder_.write(name, bytes);
    EXPECT_THAT([&] { open(); }, fails_with(cause));
  }

  TempFolder folder_;
  TestTensors tensors_ = {{"model.embed_tokens.weight", filled({4, 2})},
                          {"model.layers.10.self_attn.q_proj.bias", {{3}, std::string(6, 0), 30, "BF16"}}};
};

TEST_F(Folder, GivesWeights) {
  folder_.write("model.safetensors", safetensors_file(tensors_));
  const Checkpoint checkpoint = open();
  EXPECT_TRUE(checkpoint.is_folder());
  EXPECT_EQ(checkpoint.tensors().size(), 2);
  const Weight table = weight_of(checkpoint, "model.embed_tokens.weight");
  EXPECT_EQ(table.rows, 4);
  EXPECT_EQ(table.columns, 2);
  EXPECT_EQ(weight_of(checkpoint, "model.layers.10.self_attn.q_proj.bias").format, Format::BF16);
}

TEST_F(Folder, GivesTheTextModelsSettings) {
  folder_.write("config.json",
                R"({"model_type": "outer", "a": 1, "b": null, "text_config": {"a": 2, "b": 3, "c": 4}})");
  const Checkpoint checkpoint = open();
  EXPECT_EQ(checkpoint.settings().get<int>("config.a"), 1);
  EXPECT_EQ(checkpoint.settings().get<int>("config.b"), 3);
  EXPECT_EQ(checkpoint.settings().get<int>("config.c"), 4);
}

TEST_F(Folder, ReadsPythonsInfinity) {
  folder_.write("config.json", R"({"model_type": "a\\\"Infinity", "limit": [-Infinity, Infinity]})");
  const Checkpoint checkpoint = open();
  EXPECT_EQ(checkpoint.settings().get<std::string>("config.model_type"), "a\\\"Infinity");
  EXPECT_EQ(checkpoint.settings().get<std::string>("config.limit.0"), "-Infinity");
  EXPECT_EQ(checkpoint.settings().get<std::string>("config.limit.1"), "Infinity");
}

TEST_F(Folder, RefusesScalesThatDoNotFitTheirCodes) {
  const auto expect_tensors_refused = [&](const TestTensors& tensors, const std::string& cause) {
    expect_refused("model.safetensors", safetensors_file(tensors), cause);
  };
  const TestTensor fp8{{4, 64}, std::string(256, 0), 0, "F8_E4M3"};
  const TestTensor nibbles{{4, 24}, std::string(96, 0), 0, "U8"};
  const TestTensor groups{{4, 3}, std::string(12, 0), 0, "F8_E4M3"};
  expect_tensors_refused({{"a.weight", fp8}, {"a.weight_scale", filled({2, 2})}}, "do not fit each other");
  expect_tensors_refused({{"a.weight", fp8}, {"a.weight_scale", filled({1}, 1000)}}, "beyond F16's range");
  expect_tensors_refused({{"a.weight", nibbles}, {"a.weight_scale_2", filled({1})}}, "not belong to a matrix in NVFP4");
  expect_tensors_refused({{"a.weight", nibbles}, {"a.weight_scale", groups}, {"a.weight_scale_2", filled({1})}},
                         "48 columns, not a multiple of 64");
}

TEST_F(Folder, ReadsFilesSavedOnWindows) {
  folder_.write("config.json", "\xef\xbb\xbf{\r\n\"model_type\": \"qwen2\",\r\n\"hidden_size\": 64.0\r\n}\r\n");
  folder_.write("tokenizer.json", "\xef\xbb\xbf{}");
  const Checkpoint checkpoint = open();
  EXPECT_EQ(checkpoint.settings().get<int>("config.hidden_size"), 64);
  EXPECT_EQ(checkpoint.side_file("tokenizer.json"), "{}");
  EXPECT_EQ(checkpoint.side_file("chat_template.jinja"), std::nullopt);
}

TEST_F(Folder, RefusesBadConfigs) {
  expect_refused("config.json", "", "config.json is not valid JSON");
  expect_refused("config.json", "{\"model_type\":\n\"lla", "config.json is not valid JSON");
  expect_refused("config.json", R"({"a": 1e999})", "config.json is not valid JSON");
  expect_refused("config.json", "[]", "not a JSON object");
  expect_refused("config.json", "{}", "model_type in config.json");
  expect_refused("config.json", "{\"a\":" + std::string(100000, '[') + std::string(100000, ']') + "}", "too deeply");
  expect_refused("config.json", std::string(3 << 20, '['), "too large");
}

TEST_F(Folder, NeedsAConfigOrATokenizer) {
  std::filesystem::remove(folder_.path() / "config.json");
  EXPECT_THAT([&] { open(); }, fails_with("has no config.json"));
  expect_refused("model.gguf", "", "pass the file");
  folder_.write("tokenizer.json", "{}");
  EXPECT_TRUE(open().tensors().empty());
}

TEST_F(Folder, RefusesEveryTruncation) {
  const std::string whole = safetensors_file(tensors_);
  for (size_t size = 0; size < whole.size(); ++size)
    expect_refused("model.safetensors", whole.substr(0, size), "truncated");
}

TEST_F(Folder, RefusesHostileHeaders) {
  const auto expect_header_refused = [&](const std::string& header, const std::string& cause) {
    expect_refused("model.safetensors", pack_text(header) + std::string(64, 0), cause);
  };
  expect_refused("model.safetensors", pack(~uint64_t{0}) + "{}", "past the end");
  expect_refused("model.safetensors", "version https://git-lfs.github.com/spec/v1", "git lfs pull");
  expect_header_refused(R"({"t": 1})", "lacks a valid");
  expect_header_refused(R"({"t": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]}})", "lacks a valid");
  expect_header_refused(R"({"t": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}})", "does not match");
  expect_header_refused(R"({"t": {"dtype": "F32", "shape": [1], "data_offsets": [8, 4]}})", "does not match");
  expect_header_refused(R"({"t": {"dtype": "F32", "shape": [4294967296, 4294967296], "data_offsets": [0, 0]}})",
                        "a dimension of");
  expect_header_refused(R"({"t": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]},
                            "u": {"dtype": "F32", "shape": [2], "data_offsets": [4, 12]}})",
                        "overlaps");
}

TEST_F(Folder, JoinsShardsAndNamesAMissingOne) {
  const std::string index = "model.safetensors.index.json";
  folder_.write("one", safetensors_file({*tensors_.begin()}));
  expect_refused(index, R"({"weight_map": {"a": "one", "b": "two"}})", "missing: " + (folder_.path() / "two").string());
  expect_refused("two", safetensors_file(tensors_), "in another shard too");
  folder_.write("two", safetensors_file({*tensors_.rbegin()}));
  EXPECT_EQ(open().tensors().size(), 2);
  expect_refused(index, R"({"weight_map": {"a": "../one"}})", "not the name of a file beside it");
  expect_refused(index, R"({"weight_map": {"a": 1}})", "not a file name");
  expect_refused(index, "{}", "no weight_map");
}

}  // namespace
}  // namespace sluice::testing
