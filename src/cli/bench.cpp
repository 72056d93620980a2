#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <random>

#include "base/log.h"
#include "cli/bench_images.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/loading.h"
#include "cli/timeline.h"
#include "cli/work.h"

namespace sluice::cli {
namespace {

constexpr int kMaxTestTokens = 1 << 24;
constexpr int kWarmUpTokens = 16;
constexpr double kClockRiseSeconds = 0.5;

// It times either a prompt or generation.
struct Test {
  int prompt = 0;
  int generate = 0;
  int depth = 0;
  int parallel = 1;
  bool is_of_texts = false;  // `parallel` prompts, each for its vector

  // Generation starts from a prompt of at least one token, whose last step draws one more.
  int past() const { return prompt > 0 ? depth : std::max(depth, 1); }
  Role role() const { return prompt > 0 ? Role::Prompt : Role::Generated; }
  int sequence_tokens() const { return past() + prompt + generate + 1; }

  std::string name() const {
    return (prompt > 0 ? fmt::format("pp{}", prompt) : fmt::format("tg{}", generate)) +
           (depth > 0 ? fmt::format("@{}", depth) : "") + (parallel > 1 ? fmt::format("x{}", parallel) : "");
  }
};

std::vector<Test> list_tests(const BenchArguments& arguments) {
  const auto check = [](const char* flag, const std::vector<int>& values, int least) {
    for (const int value : values) {
      require(value >= least && value <= kMaxTestTokens, "{} must be from {} to {}, not {}", flag, least,
              kMaxTestTokens, value);
    }
  };
  check("-p", arguments.prompts, 0);
  check("-n", arguments.generations, 0);
  check("-d", arguments.depths, 0);
  check("-np", arguments.parallels, 1);
  check("-r", {arguments.repetitions}, 1);

  std::vector<Test> tests;
  for (const int depth : arguments.depths) {
    for (const int prompt : arguments.prompts) tests.push_back({.prompt = prompt, .depth = depth});
    for (const int generate : arguments.generations) {
      for (const int parallel : arguments.parallels)
        tests.push_back({.generate = generate, .depth = depth, .parallel = parallel});
    }
  }
  std::erase_if(tests, [](const Test& test) { return test.prompt + test.generate == 0; });
  require(!tests.empty(), "there is nothing to time: -p and -n are both 0");
  return tests;
}

// For an embedding model or a reranker: batches of texts, none longer than it takes.
std::vector<Test> text_tests(const BenchArguments& arguments, int longest) {
  require(arguments.depths == std::vector{0}, "-d is for a model that generates text");
  std::vector<Test> tests;
  for (const int prompt : arguments.prompts) {
    for (const int parallel : arguments.parallels) {
      if (prompt > 0) tests.push_back({.prompt = std::min(prompt, longest), .parallel = parallel, .is_of_texts = true});
    }
  }
  require(!tests.empty(), "there is nothing to time: -p is 0, and the model generates no text");
  return tests;
}

void size_for(const std::vector<Test>& tests, Sizing& sizing) {
  sizing.parallel = std::ranges::max(tests, {}, &Test::parallel).parallel;
  int64_t needed = 0;
  for (const Test& test : tests) {
    needed = std::max(needed, int64_t{test.sequence_tokens()} * (sizing.unified ? test.parallel : sizing.parallel));
  }
  require(needed <= kMaxTestTokens, "the tests need a context of {} tokens, and the limit is {}", needed,
          kMaxTestTokens);
  require(sizing.context == 0 || sizing.context >= needed, "the tests need -c {}, not {}", needed, sizing.context);
  if (sizing.context == 0) sizing.context = static_cast<int>(needed);
}

// The text is random, so bench drafts only when asked to. With a synthetic acceptance every round has all its drafts.
DraftOptions drafting_for(const BenchArguments& arguments, DraftOptions options) {
  const DraftArguments& given = arguments.model.draft;
  const bool names_file = arguments.model.names_draft_file();
  const bool is_asked_for =
      names_file || !given.source.empty() || !given.types.empty() || given.min_tokens > 0 || given.max_tokens;
  if (!arguments.synthetic_length) return is_asked_for ? options : DraftOptions{};
  require(options.takes_file(), "--spec-synth-len needs a drafting head or a draft model");
  if (options.source == DraftOptions::Source::Best && !names_file) options.source = DraftOptions::Source::Head;
  options.synthetic_length = arguments.synthetic_length;
  options.with_lookup = false;
  options.min_tokens = options.max_tokens;
  return options;
}

Work work_of(const Test& test, const Plan& plan, int prompt_rows) {
  if (test.is_of_texts) return step_work(plan, test.parallel, 0, test.prompt, 1);
  Work work;
  for (int done = 0; done < test.prompt; done += prompt_rows) {
    const int tokens = std::min(prompt_rows, test.prompt - done);
    work += step_work(plan, 1, test.depth + done, tokens, done + tokens == test.prompt ? 1 : 0);
  }
  for (int done = 0; done < test.generate; ++done) work += step_work(plan, test.parallel, test.past() + done, 1, 1);
  return work;
}

// Runs one test again and again. Its tokens depend on nothing but the test, the model and the sampling.
class Runner {
 public:
  Runner(Engine& engine, Timeline& timeline, Request request)
      : engine_(engine), timeline_(timeline), request_(std::move(request)), random_(request_.sampler.seed) {}

  double seconds(const Test& test) {
    timeline_.watch(test.role());
    if (test.is_of_texts) return time_texts(test);
    return test.prompt > 0 ? time_prompt(test) : time_generation(test);
  }

  // Of every token drawn so far.
  uint64_t digest() const { return digest_; }

 private:
  Request random_request(int prompt, int max_tokens) {
    Request request = request_;
    request.prompt.resize(prompt);
    for (Token& token : request.prompt) token = static_cast<Token>(random_() % engine_.vocabulary());
    request.max_tokens = max_tokens;
    request.sampler.seed = random_();
    request.reuse_cache = false;
    return request;
  }

  Usage finish(Generation generation) {
    const Update update = wait_for(std::move(generation));
    for (const GeneratedToken& generated : update.tokens) digest_ = (digest_ ^ generated.token) * 0x100000001b3;  // FNV
    return update.usage;
  }

  double time_texts(const Test& test) {
    std::vector<Request> requests(test.parallel);
    for (Request& request : requests) request = random_request(test.prompt, 0);
    const Clock::time_point begun = Clock::now();
    for (Generation& generation : engine_.submit(std::move(requests))) finish(std::move(generation));
    return seconds_between(begun, Clock::now());
  }

  double time_prompt(const Test& test) {
    Request request = random_request(test.depth + test.prompt, 1);
    if (test.depth > 0) {  // the timed request finds the depth in the cache
      timeline_.watch(std::nullopt);
      finish(
          engine_.submit({.prompt = {request.prompt.begin(), request.prompt.begin() + test.depth}, .max_tokens = 0}));
      request.reuse_cache = true;
      timeline_.watch(test.role());
    }
    const Clock::time_point begun = Clock::now();
    const Usage usage = finish(engine_.submit(std::move(request)));
    // Another test may by chance have left more of the prompt there.
    const int computed = std::min(test.prompt, usage.prompt_tokens - usage.cached_tokens);
    return seconds_between(begun, Clock::now()) * test.prompt / computed;
  }

  // No sequence generates until the last prompt ends, and the clock runs from there until all tokens are delivered.
  double time_generation(const Test& test) {
    std::vector<Request> requests;
    requests.reserve(test.parallel);
    for (int index = 0; index < test.parallel; ++index)
      requests.push_back(random_request(test.past(), test.generate + 1));
    Clock::time_point begun;
    for (Generation& generation : engine_.submit(std::move(requests))) {
      begun = std::max(begun, finish(std::move(generation)).first_token);
    }
    return seconds_between(begun, Clock::now());
  }

  Engine& engine_;
  Timeline& timeline_;
  Request request_;
  std::mt19937_64 random_;
  uint64_t digest_ = 0xcbf29ce484222325;
};

struct Result {
  Test test;
  std::vector<double> speeds;  // tokens a second
  double mean = 0;
  double deviation = 0;
  double gb_per_s = 0;
  double tflops = 0;
  uint64_t digest = 0;
  int64_t drafted = 0;
  int64_t accepted = 0;
  std::vector<TimelineRow> timeline;
};

// A GPU's clocks fall while a model loads, and under Vulkan they rise only after longer work than one prompt is.
void raise_clocks(const Test& test, Runner runner) {
  for (double seconds = 0; seconds < kClockRiseSeconds;) seconds += runner.seconds({test.prompt});
}

Result measure(const Test& test, int repetitions, const Model& model, Engine& engine, Timeline& timeline,
               const Request& request) {
  Runner runner(engine, timeline, request);
  runner.seconds({test.prompt, std::min(test.generate, kWarmUpTokens), std::min(test.depth, kWarmUpTokens),
                  test.parallel, test.is_of_texts});

  timeline.take(model, test.role());

  Result result{.test = test};
  const EngineMetrics before = engine.metrics();
  const double tokens = 1.0 * (test.prompt + test.generate) * test.parallel;
  for (int run = 0; run < repetitions; ++run) result.speeds.push_back(tokens / runner.seconds(test));
  result.mean = std::accumulate(result.speeds.begin(), result.speeds.end(), 0.0) / repetitions;
  double squares = 0;
  for (const double speed : result.speeds) squares += (speed - result.mean) * (speed - result.mean);
  result.deviation = std::sqrt(squares / std::max(1, repetitions - 1));

  result.drafted = engine.metrics().drafted_tokens - before.drafted_tokens;
  result.accepted = engine.metrics().accepted_tokens - before.accepted_tokens;

  // An accepted draft shares its step's weights, so these are the rates that undrafted tokens would need.
  const Work work = work_of(test, model.plan(), engine.limits().prompt_rows);
  result.gb_per_s = work.bytes * result.mean / tokens / 1e9;
  result.tflops = work.flops * result.mean / tokens / 1e12;
  result.digest = runner.digest();
  result.timeline = timeline.take(model, test.role());
  return result;
}

void print_jsonl(const Result& result, const Model& model, double bandwidth) {
  const Test& test = result.test;
  print(R"({{"model": {}, "device": {}, "test": "{}", "n_prompt": {}, "n_gen": {}, "n_depth": {}, "n_parallel": {}, )"
        R"("n_ubatch": {}, "avg_ts": {:.6g}, "stddev_ts": {:.6g}, "samples_ts": [{}], "gb_per_s": {:.6g}, )"
        R"("tflops": {:.6g}, "bandwidth_gb_per_s": {:.6g}, "bandwidth_share": {:.4g}, "token_digest": "{:016x}", )"
        R"("drafted": {}, "accepted": {}{}}})"
        "\n",
        json_string(model.info().name), json_string(model.backend().device().name), test.name(), test.prompt,
        test.generate, test.depth, test.parallel, model.memory().model.limits.prompt_rows, result.mean,
        result.deviation, join(result.speeds, [](double speed) { return fmt::format("{:.6g}", speed); }),
        result.gb_per_s, result.tflops, bandwidth, result.gb_per_s / bandwidth, result.digest, result.drafted,
        result.accepted, result.timeline.empty() ? "" : R"(, "timeline": )" + timeline_json(result.timeline));
}

void print_heading() {
  print("| {:16} | {:7} | {:>21} | {:>7} | {:>12} | {:>8} |\n", "test", "device", "tokens/s", "GB/s", "of bandwidth",
        "TFLOP/s");
  print("|:{:-<17}|:{:-<8}|{:->22}:|{:->8}:|{:->13}:|{:->9}:|\n", "", "", "", "", "", "");
}

void print_row(const Result& result, const Model& model, double bandwidth) {
  print("| {:16} | {:7} | {:>21} | {:7.1f} | {:11.0f}% | {:8.3f} |\n", result.test.name(),
        model.backend().device().name, fmt::format("{:.1f} ± {:.1f}", result.mean, result.deviation), result.gb_per_s,
        100 * result.gb_per_s / bandwidth, result.tflops);
}

}  // namespace

void execute(const BenchArguments& arguments) {
  if (!arguments.image_sizes.empty()) return bench_images(arguments);
  std::vector<Test> tests = list_tests(arguments);
  ModelOptions options = model_options(arguments.model);
  options.with_tokenizer = false;
  Timeline timeline;
  if (arguments.timeline) options.on_timeline = std::bind_front(&Timeline::add, &timeline);
  options.vision.enabled = false;
  options.engine = {.prompts_first = true, .draft = drafting_for(arguments, options.engine.draft)};
  options = fetch_with_bar(arguments.model.source, std::move(options));
  if (const ModelInfo info = describe(Checkpoint::open(options.path, options.overrides), options.embedding);
      info.embedding) {
    tests = text_tests(arguments, info.trained_context);
    if (!arguments.sampling.settings.empty() || arguments.generations != BenchArguments().generations)
      log::info("-n and the sampling flags have no effect: the model generates no text");
    options.embedding.parallel = std::ranges::max(arguments.parallels);
    if (options.sizing.context == 0) options.sizing.context = std::ranges::max(tests, {}, &Test::prompt).prompt;
  } else {
    size_for(tests, options.sizing);
  }
  const auto model = std::make_unique<Model>(std::move(options));

  SamplingArguments sampling = arguments.sampling;
  sampling.settings.insert(sampling.settings.begin(), {"seed", "0"});
  sampling.settings.push_back({"ignore-eos", "on"});
  const Request request = new_request(*model, sampling);
  model->memory().require_runnable();
  const double bandwidth = model->backend().measure_bandwidth() / 1e9;  // while its memory is free
  log::info("bandwidth: {:.1f} GB/s measured", bandwidth);
  const auto engine = model->start();

  const bool jsonl = arguments.output == "jsonl";
  if (!jsonl) print_heading();
  if (tests.front().prompt > 0 && !tests.front().is_of_texts && model->backend().device().name.starts_with("vulkan"))
    raise_clocks(tests.front(), {*engine, timeline, request});
  std::vector<Result> results;
  for (const Test& test : tests) {
    results.push_back(measure(test, arguments.repetitions, *model, *engine, timeline, request));
    (jsonl ? print_jsonl : print_row)(results.back(), *model, bandwidth);
  }
  for (const Result& result : results) {
    if (arguments.timeline && !jsonl) print_timeline(result.test.name(), result.timeline);
  }
}

}  // namespace sluice::cli
