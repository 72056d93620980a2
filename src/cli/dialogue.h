#pragma once

// What `run` asks of a model, once or turn after turn.

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cli/arguments.h"
#include "setup/chat_images.h"

namespace sluice::cli {

// A request, with what turns its tokens into text.
struct Turn {
  Request request;
  std::unique_ptr<ReplyReader> reader;
};

// One conversation with a model, or with --raw one text that grows.
class Dialogue {
 public:
  Dialogue(const RunArguments& arguments, const Model& model);

  // Fails if the message cannot be answered, as when it makes the conversation too long.
  Turn turn_for(const ChatMessage& message) const { return turn_after(messages_, message); }
  void record(const ChatMessage& message, const Reply& reply);

  // For another reply to the last message. Fails if there is none.
  Turn last_turn_again() const;
  void replace_last_reply(const Reply& reply);

  void clear();

 private:
  Turn turn_after(std::vector<ChatMessage> earlier, const ChatMessage& message) const;

  const RunArguments& arguments_;
  const Model& model_;
  Request defaults_;
  std::unique_ptr<ChatCodec> codec_;
  ChatImages images_{model_};
  std::vector<ChatMessage> messages_;
};

// Writes the answer to standard output, and reasoning and a closing line to standard error. Ctrl-C stops it.
Reply stream_reply(Engine& engine, Turn turn);

}  // namespace sluice::cli
