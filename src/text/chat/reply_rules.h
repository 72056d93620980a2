#pragma once

// What the reader and the guide need to know about the reply to one prompt.

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "text/chat/reply_format.h"

namespace sluice {

namespace grammar {
class Compiler;
class Grammar;
}  // namespace grammar

enum class ReplyPhase {
  Opening,  // between the parts of the reply, or before the first
  Reasoning,
  Content
};

// Tagged arguments have no quotes, so only the schema says whether 1234 is a string.
struct ParameterTypes {
  std::string schema;
  std::map<std::string, std::vector<std::string>, std::less<>> by_key;  // JSON schema's names; none: any type
};

struct ReplyRules {
  std::shared_ptr<const ReplyFormat> format;
  ReplyPhase first_phase = ReplyPhase::Opening;
  bool continues = false;         // the prompt holds the start of the reply
  std::string begun;              // the content that it holds
  bool leads_with_space = false;  // the template has one before a reply's text, and the prompt has not
  int reasoning_budget = -1;      // negative: no limit
  std::string budget_message;     // said before the closing tag that the budget forces

  std::vector<std::string> tool_names;                            // empty: calls are not looked for
  std::map<std::string, ParameterTypes, std::less<>> parameters;  // by tool, for tagged arguments
  bool single_call = false;

  const grammar::Compiler* grammars = nullptr;
  std::shared_ptr<const grammar::Grammar> call_grammar;   // of one block of calls; null if none is allowed
  std::shared_ptr<const grammar::Grammar> reply_grammar;  // of the whole reply; null if that is free
};

// For a completion without a template: all of it is text.
inline ReplyRules raw_reply_rules() {
  return {.format = std::make_shared<ReplyFormat>(), .first_phase = ReplyPhase::Content, .continues = true};
}

}  // namespace sluice
