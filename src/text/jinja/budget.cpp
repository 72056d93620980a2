#include "text/jinja/budget.h"

#include <algorithm>
#include <utility>

namespace sluice::jinja {
namespace {

constexpr size_t kBytesCopiedPerStep = 128;

struct Meter {
  const Limits* limits = nullptr;
  int64_t steps = 0;
  int64_t bytes = 0;  // since the budget began
};
thread_local Meter meter;

}  // namespace

Budget::Budget(const Limits& limits) { meter = {.limits = &limits}; }
Budget::~Budget() { meter = {}; }

void spend(size_t steps) {
  if (!meter.limits) return;
  meter.steps += static_cast<int64_t>(steps);
  if (meter.steps <= meter.limits->steps) return;
  throw OverBudget(fmt::format("it takes more than the limit of {} steps", meter.limits->steps));
}

void require_room(size_t count, size_t size) {
  if (!meter.limits || size == 0) return;
  const auto room = static_cast<size_t>(std::max<int64_t>(0, meter.limits->memory - meter.bytes));
  if (count <= room / size) return;
  throw OverBudget(fmt::format("it needs more than the limit of {} bytes of memory", meter.limits->memory));
}

Charge& Charge::operator=(Charge other) noexcept {
  std::swap(bytes_, other.bytes_);
  return *this;
}

Charge::~Charge() { meter.bytes -= static_cast<int64_t>(bytes_); }

void Charge::set(size_t bytes) {
  if (bytes > bytes_) {
    require_room(bytes - bytes_, 1);
    spend(1 + (bytes - bytes_) / kBytesCopiedPerStep);
  }
  meter.bytes += static_cast<int64_t>(bytes) - static_cast<int64_t>(bytes_);
  bytes_ = bytes;
}

}  // namespace sluice::jinja
