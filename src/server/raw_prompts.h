#pragma once

// The prompts of the routes that use no chat template.

#include <string>
#include <vector>

#include "server/field.h"
#include "server/service.h"

namespace sluice::server {

struct RawPrompt {
  std::string text;
  std::vector<Token> tokens;
};

// `prompt` is a text or a list of ids and texts, or a list of several such.
std::vector<Field> list_prompts(const Field& prompt);
// With `add_special`, text at its start gets BOS, where the tokenizer adds one.
RawPrompt read_prompt(const Field& prompt, const Service& service, bool add_special);

bool adds_special_tokens(const Field& body);

}  // namespace sluice::server
