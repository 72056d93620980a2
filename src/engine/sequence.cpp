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
      mask(request.guide ? ceil_div(vocabulary, 32) : 0),
      penalties(request, tokens) {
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
  // The guide cannot look ahead, so the rows of a draft go without.
  if (masked && position == known - 1) draw.mask = mask;
  return draw;
}

// Sampling is not enough: a mask changes which tokens top_k, top_p and min_p keep.
bool Sequence::mask_is_moot(Token drawn) const {
  if (penalties.needs_last_token()) return false;
  return !masked || (request.sampler.is_greedy() && (mask[drawn / 32] >> drawn % 32 & 1) != 0);
}

void Sequence::update_mask() { masked = request.guide && request.guide->fill_mask(mask); }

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
  update_mask();
  return std::nullopt;
}

}  // namespace sluice
