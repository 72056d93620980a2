#include "engine/request.h"

#include <algorithm>
#include <cmath>
#include <random>

namespace sluice {
namespace {

void check_token(Token token, int vocabulary, const char* where) {
  require(token >= 0 && token < vocabulary, "token {} in {} is outside the model's vocabulary of {}", token, where,
          vocabulary);
}

void check_media(std::span<const Media> all, int64_t length) {
  int64_t end = 0;
  for (const Media& media : all) {
    require(media.first >= end && media.count > 0 && media.count <= length - media.first,
            "media at position {} with {} positions must follow the media before, and lie within the prompt",
            media.first, media.count);
    end = media.first + media.count;
  }
}

void merge_biases(std::vector<LogitBias>& biases, int vocabulary) {
  std::ranges::stable_sort(biases, {}, &LogitBias::token);
  std::vector<LogitBias> merged;
  for (const LogitBias& bias : biases) {
    check_token(bias.token, vocabulary, "the logit biases");
    if (merged.empty() || merged.back().token != bias.token) merged.push_back({.token = bias.token});
    merged.back().bias += bias.bias;
    require(merged.back().bias < INFINITY, "the logit bias of token {} must be finite or minus infinity", bias.token);
  }
  require(merged.size() <= kMaxLogitBiases, "{} logit biases are too many; the limit is {}", merged.size(),
          kMaxLogitBiases);
  biases = std::move(merged);
}

}  // namespace

PromptTooLong::PromptTooLong(int64_t prompt, int context)
    : Error(
          fmt::format("prompt is too long: {} tokens, and the context holds {} with the reply; shorten it or raise -c",
                      prompt, context)),
      prompt_tokens(prompt),
      context_tokens(context) {}

void check_sampler(const SamplerSettings& sampler, int penalty_window) {
  require(std::isfinite(sampler.temperature) && sampler.temperature >= 0, "temperature must be 0 or more, not {}",
          sampler.temperature);
  require(sampler.top_k >= 0, "top_k must be 0 (all) or more, not {}", sampler.top_k);
  require(sampler.top_p >= 0 && sampler.top_p <= 1, "top_p must be from 0 to 1, not {}", sampler.top_p);
  require(sampler.min_p >= 0 && sampler.min_p <= 1, "min_p must be from 0 to 1, not {}", sampler.min_p);
  require(std::isfinite(sampler.repeat_penalty) && sampler.repeat_penalty > 0,
          "the repeat penalty must be above 0, not {}", sampler.repeat_penalty);
  require(std::isfinite(sampler.frequency_penalty) && std::isfinite(sampler.presence_penalty),
          "the frequency and presence penalties must be finite");
  require(penalty_window >= -1, "penalties can count 0 or more recent tokens, or -1 for all, not {}", penalty_window);
  require(std::isfinite(sampler.top_n_sigma), "top_n_sigma must be finite");
  require(sampler.typical_p >= 0 && sampler.typical_p <= 1, "typical_p must be from 0 to 1, not {}", sampler.typical_p);
  require(sampler.xtc_probability >= 0 && sampler.xtc_probability <= 1, "xtc_probability must be from 0 to 1, not {}",
          sampler.xtc_probability);
  require(sampler.xtc_threshold >= 0 && sampler.xtc_threshold <= 1, "xtc_threshold must be from 0 to 1, not {}",
          sampler.xtc_threshold);
}

void prepare(Request& request, int vocabulary, int context) {
  const int64_t length = std::ssize(request.prompt);
  require(length > 0, "the prompt is empty");
  require(request.max_tokens >= 0, "max_tokens must be 0 or more, not {}", request.max_tokens);
  if (length + std::min(request.max_tokens, 1) > context) throw PromptTooLong(length, context);
  request.max_tokens = std::min(request.max_tokens, context - static_cast<int>(length));

  for (const Token token : request.prompt) check_token(token, vocabulary, "the prompt");
  check_media(request.media, length);
  check_sampler(request.sampler, request.penalty_window);
  request.dry.check();
  if (request.penalty_window == -1 || request.penalty_window >= context) request.penalty_window = kUnlimited;
  if (request.sampler.top_p == 0 &&
      request.sampler.typical_p == 1) {  // the limit of ever smaller shares: the likeliest token alone
    request.sampler.top_p = 1;
    request.sampler.top_k = 1;
  }
  for (const Token token : request.suppressed) request.biases.push_back({token, -INFINITY});
  merge_biases(request.biases, vocabulary);
  require(request.top_logprobs.value_or(0) >= 0, "top_logprobs must be 0 or more");
  require(request.logits_from >= 0 && request.generated_from >= 0, "a position must be 0 or more");
}

uint64_t random_seed() { return std::random_device{}(); }

}  // namespace sluice
