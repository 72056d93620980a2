#include <filesystem>

#include "text/chat/fixture.h"

namespace sluice {
namespace {

using testing::ElementsAre;
using testing::EndsWith;

// The prompt, cut at its boundaries.
std::vector<std::string> pieces(const Tokenizer& tokenizer, const std::string& source,
                                const Conversation& conversation) {
  const ChatPrompt prompt = ChatCodec(tokenizer, {source}).encode(conversation);
  std::vector<std::string> texts(prompt.boundaries.size() + 1);
  for (int index = 0; index < std::ssize(prompt.tokens); ++index) {
    const auto piece = std::ranges::upper_bound(prompt.boundaries, index) - prompt.boundaries.begin();
    texts[piece] += tokenizer.bytes(prompt.tokens[index]);
  }
  return texts;
}

using Boundaries = ChatTest;

TEST_F(Boundaries, LieAfterEachHeaderAndBeforeTheReplysReasoning) {
  const Conversation conversation{.messages = {user("a<|im_end|>"), assistant("b"), user("<think>c")}};
  EXPECT_THAT(
      pieces(make_tokenizer({}, TokenKind::Control, true), kAlwaysThinks, conversation),
      ElementsAre("<s><|im_start|>user\n", "a<|im_end|><|im_end|>\n<|im_start|>assistant\n",
                  "b<|im_end|>\n<|im_start|>user\n", "<think>c<|im_end|>\n<|im_start|>assistant\n", "<think>\n"));
}

TEST_F(Boundaries, PassOverToolsAndTheirArguments) {
  Conversation conversation = hi_with_tools();
  conversation.messages.push_back({.role = MessageRole::Assistant, .tool_calls = {{"1", "f", R"({"s": "x"})"}}});
  conversation.messages.push_back({.role = MessageRole::Tool, .content = "done", .tool_call_id = "1"});
  EXPECT_THAT(pieces(make_tokenizer(), kQwenXml, conversation),
              ElementsAre(EndsWith("<|im_start|>user\n"), "hi<|im_end|>\n<|im_start|>assistant\n<tool_call><function=",
                          EndsWith("<|im_start|>tool\n"), testing::StartsWith("done"), ""));
}

TEST_F(Boundaries, DoNotDriftWhereTheTokenizerChangesTheText) {
  TokenizerSpec spec = byte_level_spec();
  spec.normalizer = {text_step::Normalize{NormalForm::Nfc}};
  add_token(spec, "<|im_start|>", TokenKind::Control);
  spec.eos = add_token(spec, "<|im_end|>", TokenKind::Control);
  const Conversation conversation{.messages = {user("e\u0301e\u0301e\u0301"), assistant("b"), user("c")}};
  EXPECT_THAT(pieces(Tokenizer(std::move(spec)), kChatMl, conversation),
              ElementsAre("<|im_start|>user\n", "\u00e9\u00e9\u00e9<|im_end|>\n<|im_start|>assistant\n",
                          "b<|im_end|>\n<|im_start|>user\n", "c<|im_end|>\n<|im_start|>assistant\n", ""));
}

// The last boundary is still shared by the next turn, and an edit parts from the prompt at a boundary.
TEST_F(Boundaries, AreWhereConversationsPartInPublishedTemplates) {
  const std::filesystem::path folder = "../shared/chat-templates";
  if (!std::filesystem::is_directory(folder)) GTEST_SKIP() << folder << " is absent";
  const Tokenizer tokenizer = make_tokenizer();
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    SCOPED_TRACE(file.path());
    const ChatCodec codec(tokenizer, read_chat_template_file(file.path()));
    Conversation conversation{.messages = {{MessageRole::System, "@1"}, user("@2"), assistant("@3"), user("@4\n")}};
    const ChatPrompt prompt = codec.encode(conversation);
    const auto shared_length = [&] {
      return std::ranges::mismatch(prompt.tokens, codec.encode(conversation).tokens).in1 - prompt.tokens.begin();
    };
    conversation.messages.push_back({.role = MessageRole::Assistant, .content = "@5", .reasoning = "@6"});
    conversation.messages.push_back(user("@7"));
    ASSERT_FALSE(prompt.boundaries.empty());
    EXPECT_GE(shared_length(), prompt.boundaries.back());
    for (const int edited : {3, 2, 1}) {
      conversation.messages[edited].content = "edited";
      const auto shared = shared_length();  // in a reply, that may be after <think></think>
      EXPECT_THAT(prompt.boundaries, testing::Contains(testing::AllOf(testing::Le(shared), testing::Ge(shared - 2))));
    }
  }
}

}  // namespace
}  // namespace sluice
