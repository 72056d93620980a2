// llama-perplexity's method, so that the figures compare: the text is cut into chunks of -c tokens, each computed
// alone, and the second half of each is scored.

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "base/saved_text.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/input.h"
#include "cli/loading.h"
#include "engine/logprobs.h"

namespace sluice::cli {
namespace {

constexpr int kDefaultChunk = 512;

struct Losses {
  double sum = 0;
  double sum_of_squares = 0;
  int64_t count = 0;

  void add(double loss) {
    sum += loss;
    sum_of_squares += loss * loss;
    ++count;
  }
  double mean() const { return sum / static_cast<double>(count); }
  double perplexity() const { return std::exp(mean()); }
  double standard_error() const {
    const double variance = sum_of_squares / static_cast<double>(count) - mean() * mean();
    return variance > 0 ? perplexity() * std::sqrt(variance / static_cast<double>(count - 1)) : 0;
  }
};

}  // namespace

void execute(const PerplexityArguments& arguments) {
  ModelOptions options = model_options(arguments.model);
  const int length = options.sizing.context == 0 ? kDefaultChunk : options.sizing.context;
  require(length >= 4, "-c must be 4 or more, not {}", length);
  require(arguments.chunks == -1 || arguments.chunks > 0, "--chunks must be 1 or more, not {}", arguments.chunks);
  std::string text = to_utf8(read_bytes({.file = arguments.file}), arguments.file);  // line ends are scored as they are
  if (text.ends_with('\n')) text.pop_back();

  options.engine = {};
  options.sizing.context = length;
  options.sizing.parallel = 1;
  options.sizing.scores_prompts = true;
  options.vision.enabled = false;
  const auto model = open_model(arguments.model.source, options);
  model->require_generation();
  const Tokenizer& tokenizer = model->tokenizer();
  const std::vector<Token> tokens = tokenizer.encode(text, {.parse_special = false});
  int64_t chunks = std::ssize(tokens) / length;
  require(chunks > 0, "{} has {} tokens, fewer than one chunk of {}; use a longer text or a lower -c", arguments.file,
          tokens.size(), length);
  require(std::ranges::max(tokens) < model->plan().vocabulary(),
          "the text has tokens that the model has no logits for");
  if (arguments.chunks > 0) chunks = std::min<int64_t>(chunks, arguments.chunks);

  Losses losses;
  const auto engine = model->start();
  for (int64_t index = 0; index < chunks; ++index) {
    const auto chunk = std::span(tokens).subspan(index * length, length);
    Request request{.prompt = {chunk.begin(), chunk.end() - 1}, .max_tokens = 0, .logits_from = length / 2};
    if (tokenizer.adds_bos()) request.prompt.front() = tokenizer.bos().value_or(chunk.front());
    request.on_logits = [&](int position, std::span<const float> logits) {
      losses.add(log_sum_exp(logits) - logits[chunk[position + 1]]);
    };
    wait_for(engine->submit(std::move(request)));
    log::info("chunk {} of {}: {:.4f}", index + 1, chunks, losses.perplexity());
  }
  print("PPL = {:.4f} +/- {:.5f} over {} tokens\n", losses.perplexity(), losses.standard_error(), losses.count);
}

}  // namespace sluice::cli
