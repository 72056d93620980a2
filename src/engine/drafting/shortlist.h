#pragma once

#include <vector>

#include "engine/drafting/drafter.h"
#include "plan/plan.h"

namespace sluice {

// Chooses the part of the vocabulary that a head's drafts leave out, by how often each sequence's own recent tokens
// have been there. So a text in any language is drafted for from the rows that it uses, and at worst from all.
class Shortlist {
 public:
  // Unless it `adapts`, it keeps to the widest gap, as it does for English and for code.
  Shortlist(const Plan& plan, int sequences, bool adapts);

  void start(const Sequence& sequence);
  void follow(const Sequence& sequence);

  // For one step that drafts for all of them.
  VocabularyGap gap_for(std::span<const Drafter::Order> orders) const;

 private:
  struct Record {
    int followed = 0;
    std::vector<Estimate> misses;  // the share of tokens in each gap
  };

  std::vector<VocabularyGap> gaps_;
  int vocabulary_;
  bool adapts_;
  std::vector<Record> records_;
};

}  // namespace sluice
