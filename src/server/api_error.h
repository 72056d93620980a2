#pragma once

#include <cstdint>
#include <exception>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "base/error.h"

namespace sluice::server {

// Whose wording and shape an error takes.
enum class Dialect { OpenAi, Anthropic };

// A request that is answered with an error status.
class ApiError : public Error {
 public:
  ApiError(int status, std::string message, std::string code = {}, std::string parameter = {});

  // The engine's errors get their own statuses, any other Error is the request's fault, and the rest are ours.
  static ApiError from(const std::exception& error, Dialect dialect);

  nlohmann::ordered_json body(Dialect dialect) const;

  int status;
  std::string code;
  std::string parameter;
  std::string remark;  // follows the message in the body. It is never cut, so it must not quote the request
  std::map<std::string, int64_t> counts;  // further members of the body, as llama.cpp's clients read them
};

}  // namespace sluice::server
