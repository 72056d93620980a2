#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "backend/step.h"
#include "engine/generation.h"
#include "engine/penalties.h"
#include "engine/prompt_images.h"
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
  // Known tokens, but for the last, that are still to be fed after a pause.
  int to_replay() const { return std::max(0, known - 1 - fed); }
  int draft_length() const { return static_cast<int>(tokens.size()) - known; }
  bool scores(int position) const {
    return request.on_logits && position >= request.logits_from && position < prompt_length();
  }
  bool is_complete_at(int end) const { return request.max_tokens == 0 && end == known; }
  bool in_prompt() const { return fed < generated_from; }
  bool generating() const { return !in_prompt() && (fed < known || draws_to_launch() > 0); }

  bool is_masked() const { return request.guide && request.guide->constrains(); }

  // The draw from the logits of `position`, which is that of the last known token or of one after it.
  Draw draw_at(int position) const;

  void add_resume_point(int position);

  // Asks the guide what may follow the known tokens.
  void update_mask();

  // Appends a guess, and works out the mask that would follow it. Returns false if it is not worth checking: the model
  // could not draw it, or the reply would end there.
  bool add_draft(Token token);
  void drop_drafts();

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
  int seat = -1;       // its number in steps and in the cache, while it runs
  int fed = 0;         // positions that are cached or in flight
  int unabsorbed = 0;  // of those, the accepted drafts that its state has yet to take in
  int draws_in_flight = 0;
  bool draw_is_void = false;  // the one in flight went ahead without a mask that it turned out to need
  int drafted = 0;            // tokens of the draft in flight
  int port_row = -1;          // that has the model's state before the last known token; -1: none does

  Penalties penalties;
  PromptImages images;

 private:
  void fill_mask(TokenGuide& guide, int index);

  int vocabulary_;
  // For the last known token and each drafted one, what may follow it. Empty: anything.
  std::vector<std::vector<uint32_t>> masks_;
  std::unique_ptr<TokenGuide> guide_after_drafts_;
};

using SequencePtr = std::shared_ptr<Sequence>;

}  // namespace sluice
