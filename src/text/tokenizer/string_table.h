#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace sluice {

// Many short strings in one buffer, at four bytes each beyond their own.
class StringTable {
 public:
  StringTable() = default;
  // String i is string_at(i).
  StringTable(size_t count, const auto& string_at) {
    starts_.reserve(count + 1);
    for (size_t index = 0; index < count; ++index) {
      text_ += string_at(index);
      require(text_.size() <= std::numeric_limits<uint32_t>::max(), "the tokenizer's vocabulary is over 4 GiB");
      starts_.push_back(static_cast<uint32_t>(text_.size()));
    }
    text_.shrink_to_fit();
  }

  size_t size() const { return starts_.size() - 1; }
  std::string_view operator[](size_t index) const {
    return {text_.data() + starts_[index], starts_[index + 1] - starts_[index]};
  }

 private:
  std::string text_;
  std::vector<uint32_t> starts_ = {0};  // and the end
};

}  // namespace sluice
