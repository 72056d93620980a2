#pragma once

// An entry to each parser. They run in a folder that seeds.py has filled, which also shows the form of their inputs.
// A parser may refuse its input with an Error. Any other exception is a fault, as is a broken promise.

#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "base/error.h"

namespace sluice::fuzz {

void open_gguf(std::string_view input);
void open_safetensors(std::string_view input);
void open_config(std::string_view input);
void open_tokenizer(std::string_view input);

void render_template(std::string_view input);
void read_reply(std::string_view input);
void follow_schema(std::string_view input);

void answer_request(std::string_view input);
void read_presets(std::string_view input);

void read_image(std::string_view input);

inline void promise(bool kept, std::string_view what) {
  if (kept) return;
  fmt::print(stderr, "broken promise: {}\n", what);
  std::abort();
}

// So that one refusal does not hide the steps after it.
template <class Step>
void attempt(Step step) {
  try {
    step();
  } catch (const Error&) {
  }
}

}  // namespace sluice::fuzz
