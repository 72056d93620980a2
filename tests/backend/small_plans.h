#pragma once

// The parts of a test of one op.

#include "backend/harness.h"

namespace sluice::test {

constexpr int kVocabulary = 100;

// Ends the plan, with the value as its logits.
Plan show(PlanBuilder& plan, Value value);
// A random row for each token.
Value input(PlanBuilder& plan, reference::RandomWeights& random, int width, float deviation = 1);
// Puts a product after the value, as a model does.
Value passed_on(PlanBuilder& plan, reference::RandomWeights& random, Value value);

Texts two_texts(reference::RandomWeights& random, int length = 70);
// A prompt of `length` and generated tokens after it, beside a second sequence; then the same in other steps.
void check_texts(Driver&& driver, int length = 70, int chunk = 29);

Texts draft_texts();
// Feeds draft_texts() to one driver token by token, and to the other with drafts of which some are wrong.
void check_drafts(Driver&& plain, Driver&& driver);

}  // namespace sluice::test
