#include "cli/timeline.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "cli/console.h"
#include "cli/op_summary.h"

namespace sluice::cli {
namespace {

constexpr size_t kShownDetail = 72;

const char* pass_prefix(const Plan& plan, int op) {
  if (plan.text().ops.contains(op)) return "";
  const Pass* draft = plan.find(Pass::Kind::Draft);
  return draft != nullptr && draft->ops.contains(op) ? "draft: " : "image: ";
}

// Each number that follows `before` becomes N.
std::string without_numbers(std::string text, std::string_view before) {
  for (size_t at = text.find(before); at != std::string::npos; at = text.find(before, at + 1)) {
    const size_t first = at + before.size();
    const size_t end = std::min(text.find_first_not_of("0123456789", first), text.size());
    if (end > first) text.replace(first, end - first, "N");
  }
  return text;
}

}  // namespace

void Timeline::watch(std::optional<Role> role) {
  const std::lock_guard lock(mutex_);
  watched_ = role;
}

void Timeline::add(Role role, int first_op, std::span<const double> seconds) {
  const std::lock_guard lock(mutex_);
  if (watched_ != role) return;
  sums_.resize(std::max(sums_.size(), first_op + seconds.size()));
  for (size_t index = 0; index < seconds.size(); ++index) {
    ++sums_[first_op + index].steps;
    sums_[first_op + index].seconds += seconds[index];
  }
}

std::vector<TimelineRow> Timeline::take(const Model& model, Role role) {
  const std::lock_guard lock(mutex_);
  const Plan& plan = model.plan();
  std::map<std::tuple<std::string, std::string, std::string>, Sum> alike;
  for (int op = 0; op < std::ssize(sums_); ++op) {
    if (sums_[op].steps == 0) continue;
    const OpSummary summary = summarise(plan, plan.ops[op]);
    const KernelChoice& kernels = model.memory().assessment.kernels[op];
    Sum& sum = alike[{fmt::format("{}{}", pass_prefix(plan, op), summary.name),
                      without_numbers(without_numbers(summary.detail, "blk."), "layers."),
                      without_numbers(role == Role::Prompt ? kernels.prompt : kernels.generated, "op ")}];
    sum.steps += sums_[op].steps;
    sum.seconds += sums_[op].seconds;
  }
  std::vector<TimelineRow> rows;
  for (const auto& [names, sum] : alike) {
    const double steps = sums_.front().steps;
    const auto& [op, detail, kernel] = names;
    rows.push_back({op, detail, kernel, sum.steps / steps, std::max(0.0, 1e6 * sum.seconds / steps)});
  }
  std::ranges::stable_sort(rows, std::greater{}, &TimelineRow::microseconds);
  sums_.clear();
  return rows;
}

void print_timeline(const std::string& test, std::span<const TimelineRow> rows) {
  double total = 0;
  for (const TimelineRow& row : rows) total += row.microseconds;
  print("\n{}: the ops of a step take {:.1f} us\n\n", test, total);
  print(
      "|        us | share | count |   us each | op | kernel | on "
      "|\n|----------:|------:|------:|----------:|:--|:--|:--|\n");
  for (const auto& [op, detail, kernel, count, microseconds] : rows) {
    print("| {:9.1f} | {:4.1f}% | {:5.3g} | {:9.1f} | {} | {} | {} |\n", microseconds, 100 * microseconds / total,
          count, microseconds / count, op, kernel,
          detail.size() > kShownDetail ? detail.substr(0, kShownDetail) + "..." : detail);
  }
}

std::string timeline_json(std::span<const TimelineRow> rows) {
  const auto object = [](const TimelineRow& row) {
    return fmt::format(R"({{"op": {}, "detail": {}, "kernel": {}, "count": {:.6g}, "us": {:.6g}}})",
                       json_string(row.op), json_string(row.detail), json_string(row.kernel), row.count,
                       row.microseconds);
  };
  return fmt::format("[{}]", join(rows, object));
}

}  // namespace sluice::cli
