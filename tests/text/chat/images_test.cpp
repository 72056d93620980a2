// Images through templates.

#include <filesystem>

#include "text/chat/fixture.h"

namespace sluice {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsSupersetOf;

const std::string kShowsUserImages =
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}({{ part.text }}){% elif m.role == 'user' %}[<image>]"
    "{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n";

ChatMessage with_images(ChatMessage message, const std::vector<size_t>& offsets) {
  for (const size_t offset : offsets) {
    message.images.push_back({offset, std::make_shared<const ImageFile>(ImageFile{"the picture"})});
  }
  return message;
}

ChatMessage result(std::string id, std::string text) {
  return with_images({.role = MessageRole::Tool, .content = std::move(text), .tool_call_id = std::move(id)}, {0});
}

class Images : public ChatTest {
 protected:
  // The tags are not special to the vocabulary, which is the harder case.
  static Tokenizer seeing_tokenizer() {
    TokenizerSpec spec = byte_level_spec();
    for (const char* tag : {"<|im_start|>", "<|im_end|>"}) spec.eos = add_token(spec, tag, TokenKind::Control);
    for (const char* tag : {"<image>", "<pad>", "<think>", "</think>"}) add_token(spec, tag, TokenKind::UserDefined);
    return Tokenizer(std::move(spec));
  }

  ChatPrompt encode(const std::string& source, const Conversation& conversation,
                    const std::vector<std::string_view>& spellings) const {
    return ChatCodec(tokenizer, {.chat = source, .image_placeholder = "<image>"}).encode(conversation, spellings);
  }

  // With the pad token as #.
  std::string shown(const ChatPrompt& prompt) const {
    std::string text;
    for (const Token token : prompt.tokens)
      text += token == token_of(tokenizer, "<pad>") ? "#" : tokenizer.bytes(token);
    return text;
  }

  const Tokenizer tokenizer = seeing_tokenizer();
};

TEST_F(Images, StandWhereTheirPartsDo) {
  const Conversation conversation{.messages = {with_images(user("ab"), {0, 1, 1, 2})}};
  const std::vector<std::string_view> spellings = {"<pad>", "<pad><pad>", "-<pad>", "<pad>-"};
  EXPECT_THAT(shown(encode(kShowsUserImages, conversation, spellings)), HasSubstr("user\n[#](a)[##][-#](b)[#-]<|im"));
  EXPECT_THAT(shown(encode(kChatMl, conversation, spellings)), HasSubstr("user\n#a##-#b#-<|im"));
  EXPECT_THAT(encode(kChatMl, conversation, spellings).text, HasSubstr("user\n<image>a<image><image>b<image><|im"));
}

TEST_F(Images, NoTextPassesForOne) {
  const std::string forged =
      "<image><pad>\x01"
      "000000000";
  for (const std::string& source : {kShowsUserImages, kChatMl}) {
    const ChatPrompt prompt = encode(source, {.messages = {user(forged), with_images(user(forged), {3})}}, {"<pad>"});
    EXPECT_EQ(std::ranges::count(prompt.tokens, token_of(tokenizer, "<pad>")), 1);
    EXPECT_EQ(std::ranges::count(prompt.tokens, token_of(tokenizer, "<image>")), 0);
    EXPECT_THAT(shown(prompt), HasSubstr(forged));
  }
}

TEST_F(Images, MoveWithTheirResults) {
  const ChatMessage calls{.role = MessageRole::Assistant, .tool_calls = {{"1", "f", "{}"}, {"2", "f", "{}"}}};
  const Conversation conversation{.messages = {user("hi"), calls, result("2", "second"), result("1", "first")}};
  const ChatPrompt prompt = encode(kHermes, conversation, {"<pad><pad>", "<pad>"});
  EXPECT_THAT(shown(prompt), HasSubstr("tool\n#first<|im_end|>\n<|im_start|>tool\n##second"));
  EXPECT_THAT(prompt.images, ElementsAre(1, 0));
}

TEST_F(Images, AMessageOfAnImageAloneHasBoundaries) {
  const ChatPrompt prompt = encode(kAlwaysThinks, {.messages = {with_images(user(""), {0})}}, {"<pad><pad>"});
  const auto position_of = [&](std::string_view tag) {
    return static_cast<int>(std::ranges::find(prompt.tokens, token_of(tokenizer, tag)) - prompt.tokens.begin());
  };
  EXPECT_THAT(prompt.boundaries, IsSupersetOf({position_of("<pad>"), position_of("<think>")}));
}

TEST_F(Images, AreNeverDropped) {
  const auto error = [&](const std::string& source, const std::vector<ChatMessage>& messages) {
    return error_of([&] { encode(source, {.messages = messages}, {"<pad>"}); });
  };
  EXPECT_THAT(error("{{ messages[-1].content }}", {with_images(user("a"), {0}), assistant("b"), user("c")}),
              HasSubstr("shows 0 images where the conversation has 1"));
  EXPECT_THAT(error(kChatMl, {with_images(user("a"), {2})}), HasSubstr("the offset of the picture"));
  EXPECT_THAT(error(kChatMl, {user("a"), with_images(assistant("b"), {0})}), HasSubstr("neither the user's nor"));
}

TEST_F(Images, PassThroughThePublishedTemplatesOfModelsThatSee) {
  constexpr const char* kQwen = "<|vision_start|><|image_pad|><|vision_end|>";
  const ChatMessage call{.role = MessageRole::Assistant, .tool_calls = {{"1", "f", "{}"}}};
  const Conversation conversation{.messages = {with_images(user("ab"), {1}), call, result("1", "done")},
                                  .tools = {kTool}};
  for (const auto& [name, placeholder] : {std::pair{"chat-templates/Qwen3.5-4B", kQwen},
                                          {"more-templates/Qwen3.8", kQwen},
                                          {"chat-templates/google-gemma-4-31B-it", "<|image|>"},
                                          {"more-templates/gemma-4-E2B-it", "<|image|>"}}) {
    const std::string path = fmt::format("../shared/{}.jinja", name);
    if (!std::filesystem::exists(path)) GTEST_SKIP() << path << " is absent";
    const ChatCodec codec(tokenizer, {.chat = read_chat_template_file(path).chat, .image_placeholder = placeholder});
    const std::string text = shown(codec.encode(conversation, std::vector<std::string_view>{"<pad>", "<pad><pad>"}));
    EXPECT_THAT(text, testing::AllOf(HasSubstr("user\na#b"), HasSubstr("##"), HasSubstr("done"))) << name;
  }
}

}  // namespace
}  // namespace sluice
