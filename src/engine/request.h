#pragma once

// What the engine is asked, and what it answers.

#include <chrono>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/sampling.h"
#include "base/error.h"
#include "base/token.h"
#include "cache/prefix.h"
#include "engine/dry.h"
#include "text/chat/token_guide.h"

namespace sluice {

using Clock = std::chrono::steady_clock;

inline double seconds_between(Clock::time_point start, Clock::time_point end) {
  return std::chrono::duration<double>(end - start).count();
}

constexpr int kUnlimited = std::numeric_limits<int>::max();

// What the frequency and presence penalties count. The repeat penalty always counts the window.
enum class PenaltyScope {
  Window,  // as in llama.cpp
  Reply,   // all of the reply and none of the prompt, as in OpenAI's API
};

struct Request {
  std::vector<Token> prompt;
  std::vector<Media> media;        // of the prompt: ascending, and apart
  std::string owner;               // requests share the cache only with those of the same owner
  int max_tokens = kUnlimited;     // cut to the room that the context has left; 0 only computes the prompt
  std::vector<Token> stop_tokens;  // empty: ignore_eos

  int second_segment = kUnlimited;  // of a pair of texts: the position where the second begins

  SamplerSettings sampler;
  int penalty_window = 64;  // how many of the latest tokens, the prompt's included, the penalties count; -1: all
  PenaltyScope penalty_scope = PenaltyScope::Window;
  DrySettings dry;
  std::vector<LogitBias> biases;      // those of one token add up
  std::vector<Token> suppressed;      // never drawn, whatever their biases
  std::shared_ptr<TokenGuide> guide;  // the engine's thread uses it from here on

  std::optional<int> top_logprobs;  // if set, each token comes with its log-probability and this many of the likeliest
  bool reuse_cache = true;          // false: it computes all of its prompt, and leaves nothing in RAM or on disk
  std::vector<int> boundaries;  // positions where a later prompt may well part from this one, such as between messages

  // Called when Generation::take has something new, and not again until after the next take. It runs on the engine's
  // thread, so it must only wake the consumer. It may run before submit returns, and after the Generation is gone.
  std::function<void()> on_update;

  // For scoring a text: called on the engine's thread with the logits of each prompt position from `logits_from` on.
  std::function<void(int position, std::span<const float> logits)> on_logits;
  int logits_from = 0;
  int generated_from = kUnlimited;  // prompt tokens from this position on are computed as generated tokens are
};

// Of the model's own distribution: before biases, penalties, guides and temperature.
struct TokenLogprob {
  Token token = 0;
  float logprob = 0;

  bool operator==(const TokenLogprob&) const = default;
};

struct GeneratedToken {
  Token token = 0;
  float logprob = 0;              // only with Request::top_logprobs
  std::vector<TokenLogprob> top;  // likeliest first

  bool operator==(const GeneratedToken&) const = default;
};

enum class FinishReason {
  Stop,    // the last token is one of Request::stop_tokens
  Length,  // max_tokens, or the context is full
  Cancelled,
  Failed,
};

struct Usage {
  int prompt_tokens = 0;
  int cached_tokens = 0;  // the part of the prompt that was not computed; known by the first token
  // Why not more. What follows `matched_tokens` differs from every prompt that the device and RAM hold for this owner.
  // Up to there the tokens were known, but a window or a state may not have been kept.
  int matched_tokens = 0;
  int ram_tokens = 0;        // of the cached ones, those that the device alone would not have served
  int disk_tokens = 0;       // and those that RAM would not have either
  int prompt_done = 0;       // cached or computed so far
  int encoded_tiles = 0;     // of its images
  double image_seconds = 0;  // that those took
  int generated_tokens = 0;
  int drafted_tokens = 0;
  int accepted_tokens = 0;  // of those drafted

  Clock::time_point submitted;
  Clock::time_point started;      // when it left the queue
  Clock::time_point first_token;  // or when the prompt ended, if no token followed
  Clock::time_point last_token;

  double queue_seconds() const { return seconds_between(submitted, started); }
  double prompt_seconds() const { return seconds_between(started, first_token); }
  // The prompt's last step draws the first token, so this is the time of all the others.
  double generation_seconds() const { return seconds_between(first_token, last_token); }
};

// What has happened to a request since the last update.
struct Update {
  std::vector<GeneratedToken> tokens;
  Usage usage;                         // so far
  std::optional<FinishReason> finish;  // once set, no more tokens follow
  std::string error;                   // why it Failed
  std::vector<float> vector;           // at the end, from a model that gives vectors
};

// Engine::submit throws these three, and a plain Error for any other fault in a request.

class PromptTooLong : public Error {
 public:
  PromptTooLong(int64_t prompt, int context);

  int64_t prompt_tokens;
  int context_tokens;  // which the prompt and at least one token of the reply must fit in
};

class QueueFull : public Error {
 public:
  using Error::Error;
};

// The engine has been stopped, or its device or a model's file has failed.
class Unavailable : public Error {
 public:
  using Error::Error;
};

// Fails, naming the setting, if one is outside its range.
void check_sampler(const SamplerSettings& sampler, int penalty_window);

// Fails if the request cannot run. Otherwise cuts max_tokens to the room left and merges the biases of each token.
void prepare(Request& request, int vocabulary, int context);

// For a request that names no seed. Short enough to type again.
uint64_t random_seed();

}  // namespace sluice
