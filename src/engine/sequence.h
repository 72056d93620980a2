#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "backend/step.h"
#include "engine/generation.h"
#include "engine/penalties.h"
#include "engine/request.h"

namespace sluice {

// A request on its way through the scheduler.
struct Sequence {
  // `prepared` has been through prepare.
  Sequence(Request prepared, int vocabulary);

  std::span<const Token> known_tokens() const { return std::span(tokens).first(known); }
  Prefix prefix(int length) const { return {std::span(tokens).first(length), request.media, request.owner}; }
  int prompt_length() const { return news.usage.prompt_tokens; }
  int draws_to_launch() const { return prompt_length() + request.max_tokens - known - draws_in_flight; }
  // Known tokens, but for the last, that are still to be fed: after a pause, or after a state was rolled back.
  int to_replay() const { return std::max(0, known - 1 - fed); }
  bool scores(int position) const {
    return request.on_logits && position >= request.logits_from && position < prompt_length();
  }
  bool in_prompt() const { return fed < generated_from; }
  bool generating() const { return !in_prompt() && (fed < known || draws_to_launch() > 0); }

  // The draw from the logits of `position`, which is that of the last known token or of one after it.
  Draw draw_at(int position) const;

  // Whether a token drawn without the guide's present mask, or the present penalties, is the one they would have given.
  bool mask_is_moot(Token drawn) const;

  void add_resume_point(int position);

  // Asks the guide what may come next.
  void update_mask();

  // Takes in the token drawn after the last known one. Returns why the reply ends there, if it does.
  std::optional<FinishReason> accept(const OutputResult& result);

  Request request;  // its prompt has moved to `tokens`
  std::shared_ptr<Channel> channel;
  Update news;  // its tokens are those not yet delivered
  bool has_news = false;

  // The prompt and the reply so far, which are known; then, in flight, either kLastDrawn or a draft.
  std::vector<Token> tokens;
  int known = 0;
  int generated_from = 0;          // positions from here on have the role Generated
  std::vector<int> resume_points;  // ascending positions in the prompt, at most one a page

  bool started = false;
  int slot = -1;  // its number in steps and in the cache, while it runs
  int fed = 0;    // positions that are cached or in flight
  int draws_in_flight = 0;
  int drafted = 0;  // tokens of the draft in flight

  std::vector<uint32_t> mask;
  bool masked = false;
  Penalties penalties;
};

}  // namespace sluice
