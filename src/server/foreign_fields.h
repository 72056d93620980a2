#pragma once

#include "server/field.h"
#include "server/warnings.h"

namespace sluice::server {

// Goes through the fields of OpenAI, Anthropic, llama.cpp and vLLM that sluice does not obey. One that would change the
// reply is refused, and one that only offers the model more gets a warning. At its neutral value, each is taken.
void check_foreign_fields(const Field& body, Warnings& warnings);

// The same for a request to embed or rerank.
void check_foreign_pooling_fields(const Field& body);

// For a field that only some routes obey. `neutral` is JSON.
void refuse_unless_neutral(const Field& field, std::string_view neutral, std::string_view remedy);

}  // namespace sluice::server
