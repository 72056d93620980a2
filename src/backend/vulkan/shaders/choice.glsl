// Picks the best kUsed of kExperts scores. Each expert is offered once, and then every thread calls choose.

shared uint choice_keys[kExperts];
shared uint class_bests[kUsed];      // of the experts whose indices leave each remainder
shared uvec2 candidates[kExperts];  // a key and its expert
shared uint candidate_count;
shared uint chosen[kUsed];  // best first

// Ordered as the scores are. What is not a number is the worst.
uint key_of(float score) {
  const uint bits = floatBitsToUint(score);
  return is_nan(score) ? 0 : bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

void offer(uint expert, uint key) {
  choice_keys[expert] = key;
  if (expert < kUsed) class_bests[expert] = 0;
  if (expert == 0) candidate_count = 0;
}

// At least kUsed experts are as good as the worst class's best, and seldom many more, so only those are ranked. An
// expert's rank is the count of those that beat it, so no two can share one.
void choose() {
  barrier();
  for (uint i = THREAD; i < kExperts; i += kThreads) atomicMax(class_bests[i % kUsed], choice_keys[i]);
  barrier();
  uint least = ~0u;
  for (uint i = 0; i < kUsed; ++i) least = min(least, class_bests[i]);
  for (uint i = THREAD; i < kExperts; i += kThreads) {
    if (choice_keys[i] >= least) candidates[atomicAdd(candidate_count, 1)] = uvec2(choice_keys[i], i);
  }
  barrier();
  const uint count = candidate_count;
  for (uint i = THREAD; i < count; i += kThreads) {
    const uvec2 own = candidates[i];
    uint rank = 0;
    [[dont_unroll]] for (uint first = 0; first < count; first += 8) {
      [[unroll]] for (uint j = 0; j < 8; ++j) {
        const uvec2 other = candidates[first + j < count ? first + j : i];
        rank += other.x > own.x || other.x == own.x && other.y < own.y ? 1 : 0;
      }
    }
    if (rank < kUsed) chosen[rank] = own.y;
  }
  barrier();
}
