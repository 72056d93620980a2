#pragma once

// The fields that say how tokens are drawn and when to stop, which every generating route takes.

#include <string>
#include <vector>

#include "engine/request.h"
#include "server/field.h"
#include "server/json.h"
#include "server/warnings.h"

namespace sluice {
class Tokenizer;
}

namespace sluice::server {

// Lays them over `request`.
void read_sampling(const Field& body, const Tokenizer& tokenizer, Request& request, Warnings& warnings);
std::vector<std::string> read_stop_strings(const Field& body);

// The reverse, under llama.cpp's names.
Json sampling_json(const Request& request);

}  // namespace sluice::server
