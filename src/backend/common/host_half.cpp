#include "backend/common/host_half.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"

namespace sluice {

HostHalf::HostHalf(const Plan& plan, Limits limits)
    : plan_(plan), limits_(std::move(limits)), checker_(plan, limits_), flattener_(plan, limits_) {
  for (Flight& flight : flights_) {
    flight.keeps_logits.reserve(limits_.outputs);
    flight.results.reserve(limits_.outputs);
  }
}

void HostHalf::submit(const Step& step) {
  require(submitted_ - collected_ < kMaxStepsInFlight, "more than {} steps are in flight", kMaxStepsInFlight);
  checker_.check(step);
  const auto place = static_cast<int>(submitted_ % kMaxStepsInFlight);
  const bool encodes = step.pass == Pass::Kind::Image;
  require(submitted_ == collected_ || (!encodes && flights_[collected_ % kMaxStepsInFlight].image_floats == 0),
          "an Image step must be alone in flight");
  const FlatStep& flat = flattener_.flatten(step, place);
  for (const FlatSpan& each : flat.spans) std::ranges::copy(each.span->rows, media_port() + each.offset);
  launch(flat);
  flights_[place].image_floats = encodes ? std::ssize(flat.rows) / plan_.image.group * plan_.image.row_width : 0;
  std::vector<bool>& keeps_logits = flights_[place].keeps_logits;
  keeps_logits.clear();
  for (const Output& output : step.outputs) keeps_logits.push_back(output.keep_logits);
  flights_[place].vector_width = plan_.vector_width(*plan_.find(step.pass));
  ++submitted_;
}

std::span<const OutputResult> HostHalf::collect() {
  require(collected_ < submitted_, "no step is in flight");
  const auto place = static_cast<int>(collected_++ % kMaxStepsInFlight);
  const Delivery delivery = wait(place);
  auto& [image_floats, keeps_logits, results, vector_width] = flights_[place];
  const size_t width = vector_width > 0 ? vector_width : plan_.vocabulary();
  if (image_floats > 0) {
    results.assign(1, {.vector = std::span(media_port() + MediaLayout(plan_, limits_).delivered, image_floats)});
    return results;
  }
  results.assign(keeps_logits.size(), {});
  for (size_t index = 0; index < results.size(); ++index) {
    OutputResult& result = results[index];
    if (vector_width == 0) {
      result.status = delivery.draws[index].status;
      result.token = delivery.draws[index].token;
      if (keeps_logits[index]) result.logits = {delivery.logits + index * width, width};
      continue;
    }
    result.vector = {delivery.port + (static_cast<size_t>(place) * limits_.outputs + index) * width, width};
    if (!std::ranges::all_of(result.vector, [](float x) { return std::isfinite(x); }))
      result.status = OutputResult::Status::NotFinite;
  }
  return results;
}

void HostHalf::copy_page(int pool, PageId from, PageId to) {
  check_page(pool, from);
  check_page(pool, to);
  copy_checked_page(pool, from, to);
}

void HostHalf::check_part(PageId page, const PagePart& part, const HostBlock& block) const {
  check_page(part.pool, page);
  require(part.first >= 0 && part.offset >= 0 && part.bytes > 0 && part.first + part.bytes <= page_bytes(part.pool) &&
              part.offset + part.bytes <= std::ssize(block.bytes()),
          "a copy of {} bytes reaches outside its page or its block", part.bytes);
}

void HostHalf::rewind_if_idle() {
  if (collected_ == submitted_) collected_ = submitted_ = 0;
}

}  // namespace sluice
