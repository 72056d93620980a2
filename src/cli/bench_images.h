#pragma once

#include "cli/arguments.h"

namespace sluice::cli {

// `sluice bench --image-size`: how long a prompt of one image takes, and the encoder's part of that.
void bench_images(const BenchArguments& arguments);

}  // namespace sluice::cli
