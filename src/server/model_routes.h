#pragma once

#include <string>

#include "server/json.h"
#include "server/service.h"

namespace sluice::server {

// An entry of /v1/models, with OpenAI's members and Anthropic's.
Json unloaded_model_json(const std::string& name);
// With the context length too, where clients of vLLM and llama.cpp look for it.
Json model_json(const Service& service);
Json model_list(Json models);

std::string build_info();

}  // namespace sluice::server
