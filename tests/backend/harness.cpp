#include "backend/harness.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>

#include "backend/devices.h"
#include "base/arithmetic.h"
#include "base/error.h"

namespace sluice::test {
namespace {

bool is(const DeviceListing& device, std::string_view architecture) {
  return device.description.find(architecture) != std::string::npos;
}

// Of F16 products with F32 sums.
bool has_full_rate(const DeviceListing& device) {
  return is(device, "sm_80") || is(device, "sm_90") || is(device, "sm_10");
}

using Switches = std::vector<std::string>;

// Each selects a narrower instruction set.
Switches cpu_switches(const DeviceListing& device) {
  if (is(device, "AMX")) return {"amx", "avx512", "avx512,avx-vnni", "int-dot"};
  if (is(device, "AVX-512")) return {"avx512", "avx512,avx-vnni", "int-dot"};
  return is(device, "AVX-VNNI") ? Switches{"avx-vnni", "int-dot"} : Switches{"int-dot"};
}

std::vector<Variant> variants() {
  const Switches gpu_switches = {"hopper", "wgmma", "fusion", "flash-decode", "pdl", "graphs"};
  const Switches vulkan_switches = {"coopmat", "fp16", "int-dot", "specialization", "fusion", "flash-decode", "graphs"};
  std::vector<Variant> all;
  for (const DeviceListing& device : list_devices()) {
    if (!device.problem.empty() || (device.is_software && std::getenv("SLUICE_TEST_SOFTWARE") == nullptr)) continue;
    const bool cpu = device.name == "cpu";
    Variant plain{.label = device.name,
                  .device = device.name,
                  .rounding = {.int8_activations = cpu,
                               .half_products = !cpu,
                               .float_angles = !cpu,
                               .narrow_prompts = device.name.starts_with("cuda") && !has_full_rate(device)}};
    std::erase(plain.label, ':');
    // On Vulkan, prompts are rounded to bytes where they have integer dot products and no cooperative matrices.
    const auto offers = [&](const char* name) { return device.description.find(name) != std::string::npos; };
    const auto rounds_prompts = [&](std::string_view disabled) {
      return offers(", int-dot") && disabled != "int-dot" && disabled != "fp16" &&
             (disabled == "coopmat" || !offers(", coopmat"));
    };
    plain.rounding.byte_prompts = rounds_prompts("");
    all.push_back(plain);
    for (const std::string& name : cpu                               ? cpu_switches(device)
                                   : device.name.starts_with("cuda") ? gpu_switches
                                                                     : vulkan_switches) {
      Variant& variant = all.emplace_back(plain);
      variant.label += "_no_" + name;
      std::ranges::replace_if(
          variant.label, [](char letter) { return letter == '-' || letter == ','; }, '_');
      disable_features(variant.options, name);
      variant.rounding.narrow_prompts |= (name == "hopper" || name == "wgmma") && is(device, "sm_90");
      variant.rounding.byte_prompts = rounds_prompts(name);
    }
    if (device.name.starts_with("cuda")) {
      Variant& variant = all.emplace_back(plain);
      variant.label += "_no_int_dot";
      disable_features(variant.options, "hopper,int-dot");
      variant.rounding.narrow_prompts = false;
    }
    if (device.name.starts_with("vulkan")) {
      Variant& variant = all.emplace_back(plain);
      variant.label += "_textures";
      variant.options.settings["texture-weights"] = "on";
    }
  }
  return all;
}

// Opening a GPU is slow, so back ends stay open; but they must close before its runtime does, at exit.
struct OpenBackends : testing::Environment {
  void TearDown() override { by_label.clear(); }
  std::map<std::string, std::unique_ptr<Backend>> by_label;
};
auto* const open_backends = static_cast<OpenBackends*>(testing::AddGlobalTestEnvironment(new OpenBackends));

}  // namespace

INSTANTIATE_TEST_SUITE_P(, Ops, testing::ValuesIn(variants()), [](const auto& test) { return test.param.label; });

Backend& Ops::backend() {
  std::unique_ptr<Backend>& backend = open_backends->by_label[GetParam().label];
  if (!backend) backend = open_backend(GetParam().device, GetParam().options);
  return *backend;
}

Driver::Driver(Backend& backend, reference::Rounding rounding, const Plan& plan, const Texts& texts, Room room)
    : plan_(plan),
      texts_(texts),
      room_(room),
      reference_(plan, rounding, texts),
      positions_(texts.size()),
      pages_(texts.size()) {
  if (rounding.narrow_prompts || rounding.byte_prompts) {
    rounding.int8_activations = true;
    rounding.half_sums = rounding.narrow_prompts;
    rounding.int8_experts = false;
    prompt_reference_.emplace(plan, rounding, texts);
  }
  Limits limits{.sequences = static_cast<int>(texts.size()),
                .prompt_rows = room.prompt_rows,
                .generated_rows = room.generated_rows,
                .outputs = std::max(room.prompt_rows, room.generated_rows),
                .offload = room.offload,
                .draft_rows = room.generated_rows};
  int used = 0;
  for (const auto& text : texts) {
    const int pages = ceil_div(static_cast<int>(text.size()), kPageTokens);
    limits.positions = std::max(limits.positions, pages * kPageTokens);
    used += pages;
  }
  std::mt19937 engine;
  for (size_t pool = 0; pool < plan.pools.size(); ++pool) {
    if (plan.pools[pool].rule == Retention::Rule::State) {
      const int apart = plan.pools[pool].writing == Retention::Writing::InPlace ? 0 : limits.sequences;
      for (int sequence = 0; sequence < limits.sequences; ++sequence)
        pages_[sequence].push_back({sequence, apart + sequence});
      limits.pages.push_back(2 * limits.sequences);
      continue;
    }
    limits.pages.push_back(room.first_page + used);
    std::vector<PageId> ids(used);
    std::iota(ids.begin(), ids.end(), room.first_page);
    std::ranges::shuffle(ids, engine);
    auto next = ids.begin();
    for (size_t sequence = 0; sequence < texts.size(); ++sequence) {
      const auto first = std::exchange(next, next + ceil_div(std::ssize(texts[sequence]), kPageTokens));
      pages_[sequence].emplace_back(first, next);
    }
  }
  shown_pages_ = pages_;
  program_ = backend.compile(plan, limits);
}

void Driver::set_second_segment(int sequence, int position) {
  second_segments_[sequence] = position;
  reference_.set_second_segment(sequence, position);
  if (prompt_reference_) prompt_reference_->set_second_segment(sequence, position);
}

void Driver::set_spans(int sequence, std::span<const Span> spans) {
  spans_[sequence] = spans;
  reference_.set_spans(sequence, spans);
  if (prompt_reference_) prompt_reference_->set_spans(sequence, spans);
}

void Driver::bring_spans(Run& run) {
  std::vector<Span>& shown = shown_spans_[run.sequence] = {};
  for (Span span : spans_[run.sequence]) {
    const int first = std::max(span.first, run.position);
    const int end = std::min<int>(span.first + span.count, run.position + std::ssize(run.tokens));
    if (span.first + span.count <= run.position) run.rope_shift = span.rope_shift;
    if (first >= end) continue;
    const size_t width = span.rows.size() / span.count;
    span.rows = span.rows.subspan((first - span.first) * width, (end - first) * width);
    if (!span.cells.empty()) span.cells = span.cells.subspan(first - span.first, end - first);
    span.first = first;
    span.count = end - first;
    shown.push_back(span);
  }
  run.spans = shown;
  run.bidirectional = plan_.image.bidirectional && !shown.empty();
}

std::vector<Logits> Driver::encode(int sequence) {
  Run run{.tokens = texts_[sequence], .spans = spans_.at(sequence)};
  run.page_tables.resize(plan_.pools.size());
  if (plan_.kept_pools().size() < plan_.pools.size()) run.page_tables.back() = pages_[sequence].back();
  program_->submit({.role = Role::Prompt, .runs = {run}, .pass = Pass::Kind::Image});
  const std::span<const float> delivered = program_->collect().front().vector;
  std::vector<Logits> rows;
  for (auto first = delivered.begin(); first < delivered.end(); first += plan_.image.row_width)
    rows.push_back({sequence, static_cast<int>(rows.size()), {first, first + plan_.image.row_width}, true, true});
  return rows;
}

Run Driver::next_run(int sequence, std::span<const Token> tokens) {
  Run run{.sequence = sequence, .position = positions_[sequence], .tokens = tokens};
  if (second_segments_.contains(sequence)) run.second_segment = second_segments_[sequence];
  bring_spans(run);
  positions_[sequence] += static_cast<int>(tokens.size());
  for (size_t pool = 0; pool < plan_.kept_pools().size(); ++pool) {
    std::vector<PageId>& table = shown_pages_[sequence][pool] = pages_[sequence][pool];
    if (plan_.pools[pool].rule == Retention::Rule::State) {
      if (run.position == 0) table[0] = kNoPage;
      std::ranges::reverse(pages_[sequence][pool]);
      run.page_tables.emplace_back(table);
      continue;
    }
    if (const int window = plan_.pools[pool].window; window > 0) {
      std::fill_n(table.begin(), std::max(0, run.position - window + 1) / kPageTokens, kNoPage);
    }
    run.page_tables.emplace_back(table.data(), ceil_div(positions_[sequence], kPageTokens));
  }
  return run;
}

std::vector<Logits> Driver::run(Role role, const std::vector<Feed>& feeds, Keep keep) {
  Step step{.role = role};
  std::vector<Logits> rows;
  int row = 0;
  for (const auto& [sequence, count] : feeds) {
    const int first = positions_[sequence];
    require(first + count <= std::ssize(texts_[sequence]), "the test feeds more than sequence {} has", sequence);
    step.runs.push_back(next_run(sequence, std::span(texts_[sequence]).subspan(first, count)));
    had_prompt_[sequence] = role == Role::Prompt || (first > 0 && had_prompt_[sequence]);
    for (int i = 0; i < count; ++i, ++row) {
      if (keep == Keep::None || (keep == Keep::Last && i < count - 1)) continue;
      step.outputs.push_back({.row = row, .keep_logits = true});
      rows.push_back({sequence, first + i, {}, had_prompt_[sequence]});
    }
  }
  program_->submit(step);
  const std::span<const OutputResult> results = program_->collect();
  require(results.size() == rows.size(), "{} results for {} outputs", results.size(), rows.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    EXPECT_EQ(results[i].status, OutputResult::Status::Ok)
        << "sequence " << rows[i].sequence << ", position " << rows[i].position;
    rows[i].values.assign(results[i].logits.begin(), results[i].logits.end());
  }
  return rows;
}

std::vector<Logits> Driver::prompt(int sequence, int length, Keep keep, int chunk) {
  std::vector<Logits> rows;
  while (positions_[sequence] < length) {
    const int count = std::min(chunk > 0 ? chunk : room_.prompt_rows, length - positions_[sequence]);
    std::ranges::move(run(Role::Prompt, {{sequence, count}}, keep), std::back_inserter(rows));
  }
  return rows;
}

void Driver::fill_pages(Token token) {
  const std::vector<Token> page(kPageTokens, token);
  for (int sequence = 0; sequence < std::ssize(texts_); ++sequence) {
    for (seek(sequence, 0); positions_[sequence] < std::ssize(texts_[sequence]);) {
      program_->submit({.role = Role::Prompt, .runs = {next_run(sequence, page)}});
      program_->collect();
    }
    seek(sequence, 0);
  }
}

testing::AssertionResult Driver::right(const std::vector<Logits>& rows) {
  if (rows.empty()) return testing::AssertionFailure() << "no rows to compare";
  std::string first;
  int wrong = 0;
  for (size_t row = 0; row < rows.size(); ++row) {
    const auto& [sequence, position, got, after_prompt, of_image] = rows[row];
    reference::Interpreter& expecting = after_prompt && prompt_reference_ ? *prompt_reference_ : reference_;
    const reference::Row expected =
        of_image ? expecting.image_row(sequence, position) : expecting.logits(sequence, position);
    if (got.size() != expected.size()) {
      return testing::AssertionFailure() << fmt::format("row {} has {} columns, not {}", row, got.size(),
                                                        expected.size());
    }
    const int column = reference::first_outlier(got, expected);
    if (column < 0 || ++wrong > 4) continue;
    int columns = 0;
    for (size_t i = 0; i < got.size(); ++i)
      columns += std::abs(got[i] - expected[i].value) <= expected[i].tolerance() ? 0 : 1;
    first += fmt::format(
        "\n  row {} (sequence {}, position {}), column {}: got {}, expected {:.8g} +- {:.2g}; {} of {} columns are "
        "wrong",
        row, sequence, position, column, got[column], expected[column].value, expected[column].tolerance(), columns,
        got.size());
  }
  if (wrong == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure() << fmt::format("{} of {} rows are wrong:{}", wrong, rows.size(), first);
}

testing::AssertionResult same_bits(const std::vector<Logits>& got, const std::vector<Logits>& expected) {
  if (got.empty()) return testing::AssertionFailure() << "no rows to compare";
  for (const Logits& row : got) {
    const auto twin = std::ranges::find_if(expected, [&](const Logits& other) {
      return other.sequence == row.sequence && other.position == row.position;
    });
    const std::string where = fmt::format("sequence {}, position {}", row.sequence, row.position);
    if (twin == expected.end() || twin->values.size() != row.values.size()) {
      return testing::AssertionFailure() << "nothing to compare with at " << where;
    }
    if (std::memcmp(row.values.data(), twin->values.data(), row.values.size() * sizeof(float)) == 0) continue;
    size_t column = 0;
    while (std::bit_cast<uint32_t>(row.values[column]) == std::bit_cast<uint32_t>(twin->values[column])) ++column;
    return testing::AssertionFailure() << fmt::format("{}, column {}: got {}, expected {}", where, column,
                                                      row.values[column], twin->values[column]);
  }
  return testing::AssertionSuccess();
}

Texts distinct_texts(const std::vector<int>& lengths) {
  Texts texts;
  Token next = 0;
  for (const int length : lengths) {
    std::vector<Token>& text = texts.emplace_back(length);
    std::iota(text.begin(), text.end(), std::exchange(next, next + length));
  }
  return texts;
}

Rope make_rope(int turned, Rope::Pairing pairing) {
  Rope rope{.pairing = pairing};
  for (int i = 0; i < turned; i += 2) rope.frequencies.push_back(static_cast<float>(std::pow(1e4, -1.0 * i / turned)));
  return rope;
}

Plan tiny_model(reference::RandomWeights& random, TinyModel model) {
  constexpr int kWidth = 256;
  constexpr int kHidden = 512;
  constexpr Heads kHeads{.queries = 4, .kv = 2, .size = 64};
  const auto matrix = [&](int rows, int columns) { return random.matrix(model.weights, rows, columns); };
  PlanBuilder plan(model.cache, model.cache);
  const Weight table = random.matrix(model.weights, TinyModel::kVocabulary, kWidth, 4);
  Value x = plan.embed(table);
  for (const int window : {model.window, 0}) {
    const KvViews cache = plan.kv_cache(kHeads, window > 0 ? Retention{Retention::Rule::Window, window} : Retention{});
    const int kv_width = kHeads.kv * kHeads.size;
    const Value qkv = plan.linear(plan.norm(x, random.norm(kWidth)),
                                  {{matrix(kWidth, kWidth)}, {matrix(kv_width, kWidth)}, {matrix(kv_width, kWidth)}});
    const Value mixed = plan.attention(plan.rope_and_store(qkv, kHeads, make_rope(kHeads.size), cache));
    x = plan.linear({mixed}, {{matrix(kWidth, kWidth)}}, {.residual = x});
    const Input normed = plan.norm(x, random.norm(kWidth));
    const Value hidden = plan.gated_linear(normed, matrix(kHidden, kWidth), matrix(kHidden, kWidth));
    x = plan.linear({hidden}, {{matrix(kWidth, kHidden)}}, {.residual = x});
  }
  const Value logits = plan.linear(plan.norm(plan.select_rows(x), random.norm(kWidth)), {{table}});
  return std::move(plan).finish(logits);
}

}  // namespace sluice::test
