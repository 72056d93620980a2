// Attention.

#include <algorithm>

#include "backend/vulkan/lowering.h"
#include "base/error.h"

namespace sluice::vulkan {
namespace {

// Up to this many rows at shallow positions leave a GPU idle, so each of their heads gets workgroups of its own, which
// merge their segments themselves. That changes no bits.
constexpr int kFewRows = 4;

struct AttentionArguments {
  PageTables tables;
  Address queries, target, segments, tickets, rows, keys, values, sinks;
  int heads, kv_heads, first_row, row_count, window, last_of_run, most_segments;
  float scale, softcap;
};

// An attention shader, and the lines of one of its workgroups.
struct Attender {
  const Pipeline* pipeline = nullptr;
  int lines = 0;
};

Kernel attention_kernel(const Lowering& lowering, const Attention& op, const char* shader, int threads, int lines) {
  return {shader,
          {threads, lowering.cache.segment_bytes(), static_cast<int>(lowering.cache_format(op.keys)),
           static_cast<int>(lowering.cache_format(op.values)), op.heads.size, op.values.width, lines}};
}

Attender plain_attender(const Lowering& lowering, const Attention& op, int lines, bool merges = false) {
  const Tuning& tuning = lowering.tuning;
  const int threads = tuning.frugal ? round_up(op.values.width / 8, kPageTokens) : 256;
  const int room = (tuning.shared_bytes - 40 * threads - 128) / (4 * (op.heads.size + kPageTokens + 2));
  // Workgroups of equal size, as few as fit.
  lines = ceil_div(lines, ceil_div(lines, std::clamp(room, 1, 8)));
  Kernel kernel = attention_kernel(lowering, op, "attention", threads, lines);
  kernel.constants.push_back(merges);
  return {lowering.pipeline(kernel), lines};
}

std::optional<Attender> coopmat_attender(const Lowering& lowering, const Attention& op) {
  const Tuning& tuning = lowering.tuning;
  if (!tuning.coopmat) return {};
  const auto [m, n, k] = *tuning.coopmat;
  const int lines = 4 * m;
  const int shared_bytes = 64 * (op.heads.size + 8) + lines * (240 + 4 * n) + 16;
  const int room_for_queries = round_down(std::max((tuning.shared_bytes - shared_bytes) / lines / 2 - 8, 0), 16);
  // The columns of the queries that fit in registers beside the sums.
  const int fitting = tuning.many_registers ? op.heads.size : op.heads.size <= 128 ? 96 : 16;
  const int held = std::min(op.heads.size, std::max(op.heads.size - room_for_queries, fitting));
  const auto is_brain_float = [&](const CacheView& view) {
    return lowering.plan.slots[view.slot].format == Format::BF16;
  };
  if (op.heads.size % 16 != 0 || op.values.width % 16 != 0 || op.heads.size > 256 || is_brain_float(op.keys) ||
      is_brain_float(op.values) || shared_bytes > tuning.shared_bytes || tuning.subgroup_size < m ||
      tuning.subgroup_size > 4 * m) {
    return {};
  }
  Kernel kernel = attention_kernel(lowering, op, "attention_coopmat", 4 * tuning.subgroup_size, lines);
  kernel.constants.resize(16);
  kernel.constants.insert(kernel.constants.end(), {m, n, k, tuning.subgroup_size, held});
  kernel.subgroup_size = tuning.subgroup_size;
  return Attender{lowering.pipeline(kernel), lines};
}

void record_runs(const Batch& batch, const Attender& attender, AttentionArguments arguments, Visibility visibility,
                 int64_t work_of_key) {
  for (const Run& run : batch.prompt_runs) {
    arguments.row_count = static_cast<int>(run.tokens.size());
    const int end = run.position + arguments.row_count;
    const bool sees_run = visibility == Visibility::Run || (visibility == Visibility::Image && run.bidirectional);
    arguments.last_of_run = sees_run ? end - 1 : 0;
    const int keys = arguments.window > 0 ? std::min(end, arguments.window + kPageTokens) : end;
    const Grid grid{arguments.kv_heads,
                    ceil_div(arguments.row_count * (arguments.heads / arguments.kv_heads), attender.lines)};
    batch.recorder.dispatch(attender.pipeline, arguments, grid,
                            {{arguments.queries, arguments.keys}, {arguments.target}, arguments.first_row > 0},
                            work_of_key * keys * arguments.row_count);
    arguments.first_row += arguments.row_count;
  }
}

}  // namespace

Stage lower(Lowering& lowering, const Attention& op) {
  if (op.blocks) return lower_sparse(lowering, op);
  const Tuning& tuning = lowering.tuning;
  const DeviceValue queries = lowering[op.queries];
  const int group = op.heads.queries / op.heads.kv;
  require(op.values.width % 8 == 0, "the values' size must be a multiple of 8, not {}", op.values.width);
  const AttentionArguments fixed{.tables = lowering.tables(op.keys.slot),
                                 .queries = queries.address,
                                 .target = lowering[op.out].address,
                                 .keys = lowering.cache.address(op.keys.slot),
                                 .values = lowering.cache.address(op.values.slot),
                                 .sinks = lowering.weights.put(op.sinks),
                                 .heads = op.heads.queries,
                                 .kv_heads = op.heads.kv,
                                 .row_count = 1,
                                 .window = op.window,
                                 .scale = op.scale,
                                 .softcap = op.softcap};

  const Attender decode = plain_attender(lowering, op, tuning.frugal ? 4 : group);
  const int blocks = ceil_div(group, decode.lines);
  const int segments = !tuning.splits_keys ? 0 : tuning.frugal ? 4 : std::clamp(256 / (op.heads.kv * blocks), 8, 64);
  lowering.reserve(Scratch::Results,
                   4 * lowering.most_decode_rows(queries.extent) * op.heads.queries * segments * (op.values.width + 2));
  const Pipeline* merge =
      lowering.pipeline(attention_kernel(lowering, op, "attention_merge", tuning.frugal ? 32 : 128, 1));
  const bool may_merge = tuning.fuses && segments != 0;
  const Attender by_head = may_merge ? plain_attender(lowering, op, 1, true) : Attender{};
  const Address tickets = lowering.weights.put(std::vector<uint32_t>(may_merge ? kFewRows * op.heads.queries : 0));
  KernelChoice names{.generated = segments != 0 ? "split-key attention + merge" : "flash attention"};
  names.prompt = names.generated;
  Attender prefill;
  if (queries.extent == Extent::Tokens) {
    const std::optional<Attender> coopmat = coopmat_attender(lowering, op);
    prefill = coopmat ? *coopmat : plain_attender(lowering, op, tuning.frugal ? 4 : 8);
    names.prompt = coopmat ? "coopmat flash attention" : "flash attention";
    require(ceil_div(lowering.most_rows(Extent::Tokens) * group, prefill.lines) <= kMaxGroups,
            "a step has too many tokens for {} heads; lower -ub", op.heads.queries);
  }

  // A multiplication here takes about as long as four of a product's.
  const int64_t work_of_key = int64_t{4} * op.heads.queries * (op.heads.size + op.values.width);
  return {names, [=, visibility = op.visibility](const Batch& batch) {
            AttentionArguments arguments = fixed;
            arguments.rows = batch.rows(queries.extent);
            const bool is_block = visibility == Visibility::Run && batch.shape.pass == Pass::Kind::Draft;
            if (batch.is_prefill(queries.extent) || is_block)
              return record_runs(batch, prefill, arguments, visibility, work_of_key);
            const int rows = batch.count(queries.extent);
            arguments.segments = batch.scratch[Scratch::Results];
            arguments.most_segments = segments;
            if (may_merge && batch.shape.is_shallow && rows <= kFewRows) {
              arguments.tickets = tickets;
              const int used = std::min(segments, StepShape::kShallowPositions / kPageTokens);
              return batch.recorder.dispatch(by_head.pipeline, arguments, {fixed.kv_heads * used, group, rows},
                                             {{fixed.queries, fixed.keys}, {arguments.segments, fixed.target}});
            }
            batch.recorder.dispatch(decode.pipeline, arguments, {fixed.kv_heads * std::max(segments, 1), blocks, rows},
                                    {{fixed.queries, fixed.keys}, {segments != 0 ? arguments.segments : fixed.target}});
            if (segments != 0)
              batch.recorder.dispatch(merge, arguments, {fixed.heads, rows}, {{arguments.segments}, {fixed.target}});
          }};
}

}  // namespace sluice::vulkan
