#include "server/raw_prompts.h"

#include <algorithm>
#include <array>
#include <climits>

#include "engine/model.h"
#include "server/foreign_fields.h"
#include "server/prompt_size.h"

namespace sluice::server {

std::vector<Field> list_prompts(const Field& prompt) {
  if (!prompt.is_array()) return {prompt};
  std::vector<Field> items = prompt.items();
  return items.empty() || std::ranges::any_of(items, &Field::is_number) ? std::vector{prompt} : items;
}

bool adds_special_tokens(const Field& body) { return body["add_special_tokens"].boolean().value_or(true); }

RawPrompt read_prompt(const Field& prompt, const Service& service, bool add_special) {
  if (prompt.is_object()) {
    refuse_unless_neutral(prompt["multimodal_data"], "[]", "send images as parts of a chat message");
    return read_prompt(prompt["prompt_string"], service, add_special);
  }
  const Tokenizer& tokenizer = service.model.tokenizer();
  if (!prompt.is_array()) {
    const std::string text = prompt.string();
    refuse_if_far_too_long(std::array{std::string_view(text)}, service);
    return {text, tokenizer.encode(text, {.add_special = add_special})};
  }

  const int context = service.engine.limits().positions;
  std::vector<Token> tokens;
  for (const Field& item : prompt.items()) {
    if (!item.is_string()) {
      tokens.push_back(item.integer_in(0, INT_MAX));
      continue;
    }
    if (std::ssize(tokens) > context) throw PromptTooLong(std::ssize(tokens), context);
    const std::vector<Token> part = read_prompt(item, service, add_special && tokens.empty()).tokens;
    tokens.insert(tokens.end(), part.begin(), part.end());
  }
  return {tokenizer.decode(tokens), tokens};
}

}  // namespace sluice::server
