#include "engine/sequence.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "engine/logprobs.h"

namespace sluice {
namespace {

// A resume point costs a copy, and in a recurrent model it ends a step. So a long conversation that is not yet cached
// gets one only at some of its boundaries.
constexpr int kFirstPoints = 2;  // for other conversations with the same tools and system message
constexpr int kLastPoints = 16;
constexpr int kThinning = 4;  // between those, a point is skipped if that adds at most 1/4 to what an edit recomputes
constexpr int kLongestGap = 8192;  // for an edit within a long message

// Ascending, within (0, end], and only the last in each page.
std::vector<int> tidied(std::vector<int> positions, int end) {
  std::erase_if(positions, [&](int position) { return position <= 0 || position > end; });
  std::ranges::sort(positions);
  const auto same_page = [](int left, int right) { return left / kPageTokens == right / kPageTokens; };
  positions.erase(positions.begin(), std::unique(positions.rbegin(), positions.rend(), same_page).base());
  return positions;
}

// `end` is the furthest that the same prompt could resume.
std::vector<int> choose_resume_points(const std::vector<int>& boundaries, int end) {
  const std::vector<int> candidates = tidied(boundaries, end);
  const int count = static_cast<int>(candidates.size());
  std::vector<int> points{end};
  int last_kept = 0;
  for (int index = 0; index < count; ++index) {
    const int position = candidates[index];
    if (index >= kFirstPoints && index < count - kLastPoints && position - last_kept <= (end - position) / kThinning)
      continue;
    points.push_back(last_kept = position);
  }
  for (int position = kLongestGap; position < end; position += kLongestGap) points.push_back(position);
  return tidied(std::move(points), end);
}

}  // namespace

Sequence::Sequence(Request prepared, int vocabulary)
    : request(std::move(prepared)),
      tokens(std::move(request.prompt)),
      known(static_cast<int>(tokens.size())),
      generated_from(std::min(known, request.generated_from)),
      resume_points(request.reuse_cache ? choose_resume_points(request.boundaries, generated_from - 1)
                                        : std::vector<int>()),
      penalties(request, tokens),
      images(request.media),
      vocabulary_(vocabulary) {
  const Clock::time_point now = Clock::now();
  news.usage = {.prompt_tokens = known, .submitted = now, .started = now, .first_token = now, .last_token = now};
  channel = std::make_shared<Channel>(news.usage);
}

void Sequence::add_resume_point(int position) {
  resume_points.push_back(position);
  resume_points = tidied(std::move(resume_points), generated_from - 1);
}

Draw Sequence::draw_at(int position) const {
  Draw draw{.settings = request.sampler, .biases = request.biases};
  penalties.add_to(draw, std::span(tokens).first(position + 1));
  if (const int index = position - (known - 1); index < std::ssize(masks_)) draw.mask = masks_[index];
  return draw;
}

void Sequence::fill_mask(TokenGuide& guide, int index) {
  masks_.resize(index + 1);
  std::vector<uint32_t>& mask = masks_.back();
  mask.resize(guide.constrains() ? ceil_div(vocabulary_, 32) : 0);
  if (!mask.empty()) guide.fill_mask(mask);
}

void Sequence::update_mask() {
  if (request.guide) fill_mask(*request.guide, 0);
}

bool Sequence::add_draft(Token token) {
  if (token >= vocabulary_ || std::ranges::count(request.stop_tokens, token) > 0) return false;
  if (request.guide) {
    // If the guide fails here, it will again if the model does draw this token, and that fails the request.
    try {
      if (draft_length() == 0) guide_after_drafts_ = request.guide->clone();
      if (!guide_after_drafts_->allows(token)) return false;
      guide_after_drafts_->accept(token);
      fill_mask(*guide_after_drafts_, draft_length() + 1);
    } catch (const Error&) {
      return false;
    }
  }
  tokens.push_back(token);
  return true;
}

void Sequence::drop_drafts() {
  tokens.resize(known);
  if (masks_.size() > 1) masks_.resize(1);
}

std::optional<FinishReason> Sequence::accept(const OutputResult& result) {
  require(result.status != OutputResult::Status::NothingAllowed, "the constraints and logit biases allow no token");
  const Token token = result.token;
  if (known == std::ssize(tokens)) tokens.emplace_back();
  tokens[known++] = token;
  news.tokens.push_back(request.top_logprobs ? with_logprobs(token, result.logits, *request.top_logprobs)
                                             : GeneratedToken{.token = token});
  ++news.usage.generated_tokens;

  if (std::ranges::count(request.stop_tokens, token) > 0) return FinishReason::Stop;
  if (news.usage.generated_tokens == request.max_tokens) return FinishReason::Length;
  penalties.update(known_tokens());
  if (request.guide) request.guide->accept(token);
  return std::nullopt;
}

}  // namespace sluice
