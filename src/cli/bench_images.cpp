#include "cli/bench_images.h"

#include <algorithm>
#include <charconv>
#include <random>
#include <string>
#include <vector>

#include "cli/console.h"
#include "cli/loading.h"
#include "image/decode.h"

namespace sluice::cli {
namespace {

Image noise_of_size(const std::string& size) {
  int width = 0;
  int height = 0;
  const char* end = size.data() + size.size();
  const char* cross = std::from_chars(size.data(), end, width).ptr;
  const bool is_whole = cross != end && *cross == 'x' && std::from_chars(cross + 1, end, height).ptr == end;
  require(is_whole && width > 0 && height > 0, "--image-size takes sizes such as 1920x1080, not '{}'", size);
  require(int64_t{width} * height <= kMaxImagePixels, "--image-size {} is above the limit of {} pixels", size,
          kMaxImagePixels);
  Image image = black_image(width, height);
  std::minstd_rand random(width);
  for (uint8_t& value : image.rgb) value = static_cast<uint8_t>(random());
  return image;
}

// Each list has a number of milliseconds for each run.
struct Times {
  int tokens = 0;
  std::vector<double> prepare;      // resizing and hashing, which the request's own thread does
  std::vector<double> encode;       // from the resized pixels to the rows in the host's memory
  std::vector<double> first_token;  // all of those, and the text pass
};

void time_once(const Model& model, Engine& engine, const Image& image, Times& times) {
  const Clock::time_point begun = Clock::now();
  const PreparedImage prepared = prepare_image(*model.tower(), image);
  times.prepare.push_back(1e3 * seconds_between(begun, Clock::now()));
  Request request{.max_tokens = 1, .reuse_cache = false};
  for (const Media& media : prepared.media) request.prompt.resize(request.prompt.size() + media.count, prepared.token);
  times.tokens = static_cast<int>(request.prompt.size());
  int position = 0;
  place_media(prepared, position, request);
  times.encode.push_back(1e3 * wait_for(engine.submit(std::move(request))).usage.image_seconds);
  times.first_token.push_back(1e3 * seconds_between(begun, Clock::now()));
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace

void bench_images(const BenchArguments& arguments) {
  require(arguments.repetitions >= 1, "-r must be at least 1, not {}", arguments.repetitions);
  std::vector<Image> images;
  for (const std::string& size : arguments.image_sizes) images.push_back(noise_of_size(size));
  ModelOptions options = model_options(arguments.model);
  options.with_tokenizer = false;
  options.engine = {};
  const auto model = open_model(arguments.model.source, std::move(options));
  require(model->tower() != nullptr, "--image-size needs an image encoder: {}",
          model->memory().note.empty() ? "--mmproj gives one" : model->memory().note);
  const auto engine = model->start();

  const bool jsonl = arguments.output == "jsonl";
  const std::string& device = model->backend().device().name;
  if (!jsonl) {
    print("| {:11} | {:7} | {:>6} | {:>10} | {:>10} | {:>14} |\n", "image", "device", "tokens", "prepare ms",
          "encode ms", "first token ms");
    print("|:{:-<12}|:{:-<8}|{:->7}:|{:->11}:|{:->11}:|{:->15}:|\n", "", "", "", "", "", "");
  }
  for (const Image& image : images) {
    Times warm_up;
    time_once(*model, *engine, image, warm_up);
    Times times;
    for (int run = 0; run < arguments.repetitions; ++run) time_once(*model, *engine, image, times);
    const std::string size = fmt::format("{}x{}", image.width, image.height);
    if (jsonl) {
      print(R"({{"model": {}, "device": {}, "test": "image{}", "n_prompt": {}, "prepare_ms": {:.6g}, )"
            R"("encode_ms": {:.6g}, "first_token_ms": {:.6g}}})"
            "\n",
            json_string(model->info().name), json_string(device), size, times.tokens, median(times.prepare),
            median(times.encode), median(times.first_token));
    } else {
      print("| {:11} | {:7} | {:6} | {:10.1f} | {:10.1f} | {:14.1f} |\n", size, device, times.tokens,
            median(times.prepare), median(times.encode), median(times.first_token));
    }
  }
}

}  // namespace sluice::cli
