#pragma once

// What a model's files say about turning a whole text into a vector or a score.

#include <optional>
#include <string>
#include <string_view>

namespace sluice {

class Checkpoint;

// How the rows of a text's tokens become one. Rank: the family's own way, followed by a head that gives a score.
enum class Pooling { Mean, First, Last, Rank };

// As llama.cpp spells them: mean, cls, last and rank.
std::string_view pooling_name(Pooling pooling);

// What the user says, in place of the model's files.
struct EmbeddingOptions {
  bool required = false;  // refuses a model that generates text
  std::optional<Pooling> pooling;
  std::optional<bool> normalize;
  int parallel = 64;  // texts in one step
};

struct EmbeddingInfo {
  Pooling pooling = Pooling::Mean;
  bool normalize = true;          // to length 1
  std::optional<int> max_tokens;  // the longest text that its publisher means it for
  std::string prefix;             // put before every text
  std::string pair_template;      // has {query} and then {document}; empty: the tokenizer joins the two

  bool reranks() const { return pooling == Pooling::Rank; }
};

// None for a model that generates text. Fails on a step of a sentence-transformers folder that sluice would leave out.
std::optional<EmbeddingInfo> read_embedding_info(const Checkpoint& checkpoint, const EmbeddingOptions& options);

}  // namespace sluice
