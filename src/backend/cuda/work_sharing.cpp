#include "backend/cuda/work_sharing.h"

#include <algorithm>

#include "backend/cuda/batch.h"
#include "base/error.h"
#include "base/log.h"

namespace sluice::cuda {
namespace {

HostProducts::Expert expert_of(const Experts& op, const std::vector<const StoredPart*>& parts, int expert, int home) {
  std::vector<StoredMatrix> matrices;
  if (!op.has_gate()) matrices.emplace_back();
  for (const StoredPart* part : parts) {
    for (int source = 0; source < std::ssize(part->sources); ++source)
      matrices.push_back(part->matrix(source, expert, home));
  }
  const auto finished = [&](StoredMatrix matrix, const ExpertWeights& weights) {
    matrix.scale *= 1 / matrix.f16_scale;
    if (!weights.bias.empty()) matrix.bias = &weights.bias[static_cast<size_t>(expert) * matrix.rows];
    return matrix;
  };
  return {finished(matrices.at(0), op.gate), finished(matrices.at(1), op.up), finished(matrices.at(2), op.down)};
}

}  // namespace

WorkSharing::WorkSharing(const Plan& plan, const Limits& limits, Offloaded& offloaded)
    : plan_(plan),
      offload_(limits.offload),
      offloaded_(offloaded),
      most_tokens_(bucket_for(std::max(limits.generated_rows, limits.outputs))) {}

void WorkSharing::reserve(Arena& workspace, const HostProductsMaker* make_products) {
  if (offloaded_.matrices().empty()) return;
  // Each is for one token.
  int columns = 0;
  int dense_columns = 0;
  int64_t dense_rows = 0;
  int64_t visits = 0;
  int64_t results = 0;
  for (const Offloaded::MatrixHome& matrix : offloaded_.matrices()) {
    columns = std::max(columns, matrix.parts.front().fetch.columns);
    if (const auto* op = std::get_if<Experts>(&plan_.ops[matrix.residence->op])) {
      const int64_t used = plan_[op->routes].width / 2;
      visits = std::max(visits, used);
      results = std::max(results, used * plan_[op->out].width);
      continue;
    }
    int64_t rows = 0;
    for (const Offloaded::PartHome& part : matrix.parts) rows += part.stored.rows;
    dense_rows = std::max(dense_rows, rows);
    dense_columns = std::max(dense_columns, matrix.parts.front().fetch.columns);
  }
  if (visits > 0) tally_ = workspace.take<ExpertTally>(1);
  clocks_ = workspace.take<BusClock>(std::ssize(offloaded_.matrices()));
  share_ = workspace.take<float>(1);
  strips_ = workspace.take<Strip>(most_tokens_ * int8::strips_in(dense_columns));
  sums_ = workspace.take<float>(most_tokens_ * dense_rows);
  if (make_products == nullptr) return;

  if (offload_.worker == Offload::Worker::Gpu) {
    require(offloaded_.device_reads_host(), "--host-experts gpu needs the weights in pinned memory; leave it out");
    return log::info("weights in RAM: the GPU reads them over the bus");
  }
  start_worker((*make_products)(), most_tokens_ * columns, most_tokens_ * visits,
               most_tokens_ * std::max(results, dense_rows));
}

std::vector<HostSubject> WorkSharing::subjects() const {
  const auto& matrices = offloaded_.matrices();
  std::vector<HostSubject> subjects(matrices.size(), {.tile_rows = kTileRows});
  for (size_t index = 0; index < matrices.size(); ++index) {
    HostSubject& subject = subjects[index];
    const Residence& residence = *matrices[index].residence;
    for (const Offloaded::PartHome& part : matrices[index].parts) subject.parts.push_back(&part.stored);
    const auto* op = std::get_if<Experts>(&plan_.ops[residence.op]);
    if (op == nullptr) continue;
    subject.parts.push_back(&matrices.at(++index).parts.front().stored);
    subject.gating = op->gating;
    subject.used = plan_[op->routes].width / 2;
    subject.experts.resize(op->count());
    for (int home = 0; const int expert : residence.homes.in_host)
      subject.experts[expert] = expert_of(*op, subject.parts, expert, home++);
  }
  return subjects;
}

void WorkSharing::start_worker(std::unique_ptr<HostProducts> products, int64_t inputs, int64_t visits,
                               int64_t results) {
  std::vector<HostSubject> all = subjects();
  int64_t handed = 0;
  for (const HostSubject& subject : all) {
    if (!subject.experts.empty() && !offloaded_.device_reads_host()) handed = std::max(handed, subject.bytes());
  }
  const auto lay_out = [&](Arena arena) {
    exchange_ = {arena.take<HostQuestion>(1), arena.take<float>(std::ssize(all)), arena.take<float>(inputs),
                 arena.take<int32_t>(visits), arena.take<float>(results),         arena.take(handed)};
    return arena.used();
  };
  const int64_t bytes = lay_out({});
  pinned_ = allocate_pinned(bytes);
  std::fill_n(pinned_.get(), bytes, std::byte{});
  lay_out(Arena(pinned_.get()));

  log::info("weights in RAM: the CPU computes {}", shares() ? "some while others cross the bus" : "them");
  worker_ = std::make_unique<HostWorker>(std::move(products), std::move(all), exchange_);
}

bool WorkSharing::shares() const {
  return offload_.worker == Offload::Worker::Faster && offloaded_.device_reads_host();
}

Split WorkSharing::split_of(int matrix) const {
  return {exchange_, matrix, shares() ? clocks_ + matrix : nullptr, offloaded_.device_reads_host()};
}

void WorkSharing::bring_experts(const Queue& queue, const Matrix& first, const Assignments& routes,
                                const Sequences& rows) const {
  PlaceArgs place = offloaded_.placing(first.offloaded, 2);
  place.routes = routes;
  place.rows = rows;
  place.tally = tally_;
  place.adapts = offload_.adapts;
  place.split = split_of(first.offloaded);
  place_experts(queue, place);
  FetchArgs transfer = offloaded_.fetching(first.offloaded, 2);
  transfer.clock = place.split.clock;
  if (place.split.reads_host) fetch(queue, transfer);
}

Queue WorkSharing::wait_for_cpu(const Queue& queue) const {
  if (!worker_) return queue;
  wait_until_cleared(queue, &exchange_.question->pending);
  return queue.fenced();
}

void WorkSharing::finish_experts(const Queue& queue, const Matrix& first) const {
  if (offloaded_.device_reads_host() || !offload_.adapts) return;
  FetchArgs args = offloaded_.fetching(first.offloaded, 2);
  const std::byte* rows = exchange_.handed;
  for (FetchArgs::Part& part : std::span(args.parts).first(args.part_count)) {
    part.rows = rows;
    rows += part.row_bytes * kTileRows * part.tile_count;
  }
  fetch(queue, args);
}

void WorkSharing::multiply(const Queue& queue, ProductArgs product, int width) const {
  const int subject = product.matrix.offloaded;
  FetchArgs transfer = offloaded_.fetching(subject, 1);
  const Matrix& matrix = product.matrix = offloaded_.arrived(product.matrix);
  if (!worker_) {
    fetch(queue, transfer);
    return gemv(queue.fenced(), product);
  }
  round_rows(queue, {.source = {.width = width},
                     .operand = product.in,
                     .rows = product.tokens,
                     .out = strips_,
                     .copy = exchange_.inputs});
  share_matrix(queue, {split_of(subject), product.tokens, share_});
  if (shares()) {
    transfer.clock = clocks_ + subject;
    transfer.share = share_;
    fetch(queue, transfer);
    float* sums = sums_;
    for (Part part : std::span(matrix.parts).first(matrix.part_count)) {
      // The epilogue has the scale, and takes the padding too.
      part.scale = 1;
      part.rows = part.tile_count * kTileRows;
      int8_batch_product(queue, {.matrix = {part, matrix.slabs},
                                 .tokens = product.tokens,
                                 .in = strips_,
                                 .share = share_,
                                 .sums = sums,
                                 .stride = matrix.tile_count() * kTileRows});
      sums += part.rows;
    }
  }
  join_shares(wait_for_cpu(queue), {product, share_, sums_, exchange_.results});
}

}  // namespace sluice::cuda
