#include "backend/common/host_worker.h"

#include <algorithm>
#include <chrono>

namespace sluice {
namespace {

constexpr float kGuessedBytesPerSecond = 40e9F;
constexpr float kLeastSeconds = 1e-7F;
constexpr int kPollsPerYield = 4096;

}  // namespace

int64_t HostSubject::bytes() const {
  int64_t total = 0;
  for (const StoredPart* part : parts) total += part->expert_bytes();
  return total;
}

HostWorker::HostWorker(std::unique_ptr<HostProducts> products, std::vector<HostSubject> subjects,
                       const HostExchange& exchange)
    : products_(std::move(products)), subjects_(std::move(subjects)), exchange_(exchange) {
  for (size_t index = 0; index < subjects_.size(); ++index)
    exchange_.cpu_seconds[index] = static_cast<float>(subjects_[index].bytes()) / kGuessedBytesPerSecond;
  thread_ = std::thread([this] { serve(); });
}

HostWorker::~HostWorker() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void HostWorker::begin_step() {
  {
    const std::lock_guard lock(mutex_);
    ++begun_;
  }
  changed_.notify_one();
}

void HostWorker::end_step() { ++ended_; }

void HostWorker::serve() {
  const std::atomic_ref pending(exchange_.question->pending);
  for (uint32_t seen = 0; !stopping_;) {
    if (begun_ == ended_) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return stopping_ || begun_ != ended_; });
    }
    for (; seen != begun_; ++seen) {
      for (float& cost : std::span(exchange_.cpu_seconds, subjects_.size()))
        cost = std::max(cost * kHope, kLeastSeconds);
    }
    for (int poll = 0; poll < kPollsPerYield; ++poll) {
      if (pending.load(std::memory_order_acquire) == 0) continue;
      const HostQuestion question = *exchange_.question;
      answer(question);
      pending.store(0, std::memory_order_release);
    }
    std::this_thread::yield();
  }
}

void HostWorker::answer(const HostQuestion& question) {
  const HostSubject& subject = subjects_[question.subject];
  const auto start = std::chrono::steady_clock::now();
  const float effort = subject.experts.empty() ? multiply(subject, question) : run_experts(subject, question);
  const std::chrono::duration<float> time = std::chrono::steady_clock::now() - start;
  float& cost = exchange_.cpu_seconds[question.subject];
  if (effort > 0) cost = updated_cost(cost, time.count() / effort);
  if (question.wanted < 0) return;
  std::byte* to = exchange_.handed;
  for (const StoredPart* part : subject.parts) {
    part->gather(question.wanted, 0, part->rows, to);
    to += part->expert_bytes();
  }
}

float HostWorker::run_experts(const HostSubject& subject, const HostQuestion& question) {
  visits_.clear();
  for (int64_t visit = 0; visit < int64_t{question.tokens} * subject.used; ++visit) {
    if (exchange_.experts[visit] < 0) continue;
    const HostProducts::Expert& expert = subject.experts[exchange_.experts[visit]];
    visits_.push_back({&expert, static_cast<int>(visit / subject.used), exchange_.results + visit * expert.down.rows});
  }
  std::sort(visits_.begin(), visits_.end(), [](const auto& a, const auto& b) { return a.expert < b.expert; });
  products_->run_experts(exchange_.inputs, question.tokens, subject.gating, visits_);
  float effort = 0;
  for (size_t index = 0; index < visits_.size(); ++index) {
    const bool again = index > 0 && visits_[index].expert == visits_[index - 1].expert;
    effort += again ? cpu_effort(2) - cpu_effort(1) : cpu_effort(1);
  }
  return effort;
}

float HostWorker::multiply(const HostSubject& subject, const HostQuestion& question) {
  int64_t stride = 0;
  for (const StoredPart* part : subject.parts) stride += part->rows;
  rows_.clear();
  float* out = exchange_.results;
  for (const StoredPart* part : subject.parts) {
    const int first =
        subject.tile_rows * tiles_in_share(static_cast<int>(part->rows / subject.tile_rows), question.share);
    for (int token = 0; token < question.tokens && part->has_padding(); ++token)
      std::fill_n(out + token * stride, part->rows, 0.0F);
    for (int index = 0; index < std::ssize(part->sources); ++index) {
      const StoredPart::Source& source = part->sources[index];
      StoredMatrix matrix = part->matrix(index, 0, 0);
      matrix.scale = 1;
      const int own =
          source.pitch == kRunRows ? std::max(first - source.first_row, 0) : first / source.pitch * kRunRows;
      rows_.push_back({matrix, own, out + source.first_row, stride, source.pitch});
    }
    out += part->rows;
  }
  products_->multiply(exchange_.inputs, question.tokens, rows_);
  return (1 - question.share) * cpu_effort(question.tokens);
}

}  // namespace sluice
