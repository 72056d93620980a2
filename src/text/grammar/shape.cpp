#include "text/grammar/shape.h"

#include <algorithm>

#include "base/error.h"

namespace sluice::grammar {
namespace {

constexpr size_t kMaxWork = 40'000'000;  // steps of some tens of nanoseconds
constexpr size_t kWorkOfShape = 128;
constexpr size_t kMaxNotices = 32;

std::string subject(const Origin& origin) {
  return fmt::format("{} at {}", origin.keyword.empty() ? "the value" : fmt::format("'{}'", origin.keyword),
                     origin.place);
}

}  // namespace

Shape* ShapeSet::add(const std::string& place, unsigned types) {
  work_ += kWorkOfShape;
  Shape& shape = shapes_.emplace_back();
  shape.place = place;
  shape.types = types;
  return &shape;
}

void ShapeSet::mistake(const Origin& origin, std::string_view reason) {
  const std::string text = fmt::format("in {}, {} {}", use_.name, subject(origin), reason);
  if (use_.rigor != Rigor::Lenient) throw Error(text);
  relax(text + ", so it is not enforced");
}

void ShapeSet::cannot_enforce(const Origin& origin, std::string_view reason) {
  const std::string text = fmt::format("in {}, {} {}", use_.name, subject(origin), reason);
  require(use_.rigor != Rigor::Strict, "{}, so it cannot be enforced; change it, or do not ask for strict", text);
  relax(text + ", so it is not enforced");
}

void ShapeSet::relax(const std::string& notice) {
  if (relaxed_.size() > kMaxNotices || std::find(relaxed_.begin(), relaxed_.end(), notice) != relaxed_.end()) return;
  relaxed_.push_back(relaxed_.size() < kMaxNotices ? notice : "further keywords are not enforced");
}

bool ShapeSet::exhausted() const { return work_ > kMaxWork; }

}  // namespace sluice::grammar
