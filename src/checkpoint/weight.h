#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "checkpoint/format.h"

namespace sluice {

// A read-only, row-major matrix whose bytes belong to the checkpoint. A vector is one row.
struct Weight {
  std::string name;
  Format format = Format::F32;
  int64_t rows = 0;
  int64_t columns = 0;
  const std::byte* data = nullptr;  // safetensors files promise no alignment
  float scale = 1;                  // the matrix is this times the decoded values

  int64_t row_bytes() const { return stored_bytes(format, columns); }
  int64_t bytes() const { return rows * row_bytes(); }
  const std::byte* row(int64_t index) const { return data + index * row_bytes(); }
};

}  // namespace sluice
