#pragma once

// The host's part of an NgramEmbed op on every device: hashing, and reading the table's rows from their files.

#include <array>
#include <vector>

#include "base/token.h"
#include "plan/plan.h"

namespace sluice {

class ThreadPool;

// A token and then those before it, the latest first, as far as the hash's order.
using Ngram = std::array<Token, NgramHash::kMaxOrder>;
constexpr Token kBeforeStart = -1;

class NgramTable {
 public:
  // The plan must outlive it.
  NgramTable(const Plan& plan, const NgramEmbed& op);

  // Writes a row of the op's result for each n-gram.
  void read(ThreadPool& pool, const Ngram* ngrams, int count, float* out) const;

 private:
  struct Part {
    const Weight* weight;
    const MappedFile* file;  // null if it lies in none
    int64_t first_row;
  };

  void for_each_row(const Ngram& ngram, const auto& visit) const;
  void read(const Ngram& ngram, float* out) const;

  const NgramHash& hash_;
  std::vector<Part> parts_;
};

}  // namespace sluice
