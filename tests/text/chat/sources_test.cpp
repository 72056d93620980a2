#include "checkpoint/checkpoint.h"
#include "checkpoint/files.h"
#include "text/chat/codec.h"

namespace sluice::testing {
namespace {

std::string sources_at(const std::filesystem::path& path) {
  const ChatTemplates templates = find_chat_templates(Checkpoint::open(path));
  return templates.chat + "|" + templates.tool_use;
}

TEST(Sources, ComeFromAGgufsKeys) {
  const TempFolder folder;
  GgufFile file{{{"general.architecture", gguf_text("llama")}}};
  EXPECT_EQ(sources_at(folder.write("m.gguf", file.bytes())), "|");
  file.settings["tokenizer.chat_template"] = gguf_text("a");
  file.settings["tokenizer.chat_template.tool_use"] = gguf_text("b");
  EXPECT_EQ(sources_at(folder.write("m.gguf", file.bytes())), "a|b");
}

TEST(Sources, ComeFromAFolderInTheOrderOfTransformers) {
  const TempFolder folder;
  folder.write("config.json", R"({"model_type": "llama"})");
  folder.write("model.safetensors", safetensors_file({{"model.embed_tokens.weight", filled({4, 2})}}));
  EXPECT_EQ(sources_at(folder.path()), "|");
  folder.write("chat_template.json", "{");
  EXPECT_THAT([&] { sources_at(folder.path()); }, fails_with("chat_template.json must be a JSON object"));
  folder.write("chat_template.json", R"({"chat_template": "a"})");
  EXPECT_EQ(sources_at(folder.path()), "a|");
  folder.write("tokenizer_config.json",
               R"({"model_max_length": 1000000000000000019884624838656, "chat_template": "b"})");
  EXPECT_EQ(sources_at(folder.path()), "b|");
  folder.write("tokenizer_config.json",
               R"({"chat_template": [{"name": "tool_use", "template": "d"}, {"name": "default", "template": "c"}]})");
  EXPECT_EQ(sources_at(folder.path()), "c|d");
  folder.write("chat_template.jinja", "e");
  EXPECT_EQ(sources_at(folder.path()), "e|");
}

TEST(Sources, ComeFromAFile) {
  const TempFolder folder;
  EXPECT_EQ(read_chat_template_file(folder.write("t.jinja", "\xef\xbb\xbf{{ messages }}\n")).chat, "{{ messages }}\n");
  EXPECT_THAT([&] { read_chat_template_file(folder.write("t.jinja", "")); }, fails_with("is empty"));
  EXPECT_THAT([&] { read_chat_template_file(folder.write("t.jinja", "caf\xe9 ")); }, fails_with("not UTF-8 at byte 3"));
  EXPECT_THAT([&] { read_chat_template_file(folder.path()); }, fails_with("cannot read"));
}

}  // namespace
}  // namespace sluice::testing
