#pragma once

// From an image to what stands for it in a prompt.

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"
#include "cache/prefix.h"
#include "image/image.h"

namespace sluice {

struct Request;
class Tokenizer;
class Tower;

struct VisionOptions {
  std::filesystem::path mmproj;  // empty: a folder's own encoder, or none
  bool is_optional = false;      // the file came with the model, and may be left out if it cannot run
  bool enabled = true;
  bool offload = true;  // false: the encoder's weights stay in RAM
  int min_tokens = 0;   // of one image; 0: the model's own
  int max_tokens = 0;
};

// One tile, at the size that its tower takes.
struct Picture {
  const Tower* tower = nullptr;
  Image pixels;
};

struct PreparedImage {
  std::string text;          // replaces the placeholder, before the prompt is tokenized
  Token token = 0;           // of which the text has a run for each of `media`
  std::vector<Media> media;  // only their first positions are still to be set
  size_t bytes = 0;          // that it keeps in memory
};

// Any thread may use it. What it prepares must not outlive the model.
class ImageProcessor {
 public:
  // Fails if the vocabulary lacks the tower's tokens.
  ImageProcessor(const Tower& tower, const Tokenizer& tokenizer);

  // All that the model's chat template writes for an image.
  std::string placeholder() const;
  // Fails if the model takes no image of that shape.
  PreparedImage prepare(const Image& image) const;

 private:
  const Tower& tower_;
  Token token_;
};

// Appends the image's media to the request's. Each is the next run of its token from `position` on, which it advances.
void place_media(const PreparedImage& image, int& position, Request& request);

// The image as a tower takes it, for work on token ids alone.
PreparedImage prepare_image(const Tower& tower, const Image& image);

}  // namespace sluice
