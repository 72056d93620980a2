#include "text/tokenizer/steps.h"

#include "base/overloaded.h"

namespace sluice {
namespace {

using namespace text_step;

bool joins(Split::Behavior behavior, bool previous_matched, bool matched) {
  switch (behavior) {
    case Split::Behavior::MergedWithPrevious: return matched && !previous_matched;
    case Split::Behavior::MergedWithNext: return previous_matched && !matched;
    case Split::Behavior::Contiguous: return previous_matched == matched;
    default: return false;
  }
}

template <class Sink>
void split(const Split& step, std::string_view text, const Sink& sink) {
  std::string_view piece;
  bool previous_matched = false;
  step.pattern.partition(text, [&](std::string_view part, bool matched) {
    matched = matched != step.invert;
    if (!piece.empty() && joins(step.behavior, previous_matched, matched)) {
      piece = {piece.data(), piece.size() + part.size()};
    } else {
      sink(piece);
      piece = matched && step.behavior == Split::Behavior::Removed ? std::string_view() : part;
    }
    previous_matched = matched;
  });
  sink(piece);
}

std::string replace(const Replace& step, std::string_view text) {
  std::string result;
  step.pattern.partition(text,
                         [&](std::string_view part, bool matched) { result += matched ? step.replacement : part; });
  return result;
}

std::string pad(const PadWithSpaces& step, std::string_view text) {
  std::string result;
  step.pattern.partition(text, [&](std::string_view part, bool matched) {
    const std::string_view space = matched ? " " : "";
    result.append(space).append(part).append(space);
  });
  return result;
}

bool applies(const Prepend& step, std::string_view text, bool starts_text) {
  if (step.when == Prepend::When::Always) return true;
  return !text.starts_with(step.prefix) && (starts_text || step.when == Prepend::When::IfAbsent);
}

}  // namespace

void run_steps(std::span<const TextStep> steps, std::string_view text, bool starts_text,
               const std::function<void(std::string_view)>& sink) {
  if (text.empty()) return;
  if (steps.empty()) return sink(text);
  const auto next = [&](std::string_view result) { run_steps(steps.subspan(1), result, starts_text, sink); };
  const auto next_piece = [&](std::string_view piece) {
    run_steps(steps.subspan(1), piece, starts_text && piece.data() == text.data(), sink);
  };
  std::visit(Overloaded{
                 [&](const Normalize& step) { next(normalize_unicode(text, step.form)); },
                 [&](const Lowercase&) { next(lowercase(text)); },
                 [&](const PadWithSpaces& step) { next(pad(step, text)); },
                 [&](const Replace& step) { next(replace(step, text)); },
                 [&](const Prepend& step) {
                   next(applies(step, text, starts_text) ? step.prefix + std::string(text) : std::string(text));
                 },
                 [&](const Split& step) { split(step, text, next_piece); },
                 [&](const SpellBytes&) { next(spell_bytes(text)); },
             },
             steps.front());
}

}  // namespace sluice
