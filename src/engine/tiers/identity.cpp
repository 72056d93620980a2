#include "engine/tiers/identity.h"

#include <algorithm>
#include <array>
#include <variant>
#include <vector>

#include "base/arithmetic.h"
#include "base/machine.h"
#include "base/os/identity.h"
#include "base/overloaded.h"
#include "base/thread_pool.h"

namespace sluice {
namespace {

template <class T>
std::span<const std::byte> bytes_of(const std::vector<T>& values) {
  return std::as_bytes(std::span(values));
}

// By checksums of its pieces, since SHA-256 itself would take longer than loading the model does.
void add_file(Fingerprint& fingerprint, const MappedFile& file, ThreadPool& threads) {
  constexpr size_t kPieceBytes = 16 << 20;
  std::vector<Checksum> sums(ceil_div(file.bytes().size(), kPieceBytes));
  threads.for_each(std::ssize(sums), [&](int64_t index, int /*thread*/) {
    const std::span<const std::byte> rest = file.bytes().subspan(index * kPieceBytes);
    const std::array piece{rest.first(std::min(rest.size(), kPieceBytes))};
    sums[index] = checksum(piece);
    file.release(piece.front());
  });
  fingerprint.add_bytes(bytes_of(sums));
}

// Flags may have changed what the files say. Lists of strings are vocabularies, which change no arithmetic.
void add_settings(Fingerprint& fingerprint, const Settings::Entries& settings) {
  const Overloaded add{[](std::monostate) {}, [](const StoredStrings&) {},
                       [&](const std::string& text) { fingerprint.add_text(text); },
                       [&]<class T>(const std::vector<T>& numbers) { fingerprint.add_bytes(bytes_of(numbers)); },
                       [&](auto number) { fingerprint.add(number); }};
  for (const auto& [key, entry] : settings) {
    fingerprint.add_text(key);
    std::visit(add, entry);
  }
}

void add_plan(Fingerprint& fingerprint, const Plan& plan) {
  for (const Retention& pool : plan.pools) fingerprint.add(pool);
  for (const CacheSlot& slot : plan.slots) fingerprint.add(slot.heads).add(slot.width).add(slot.format).add(slot.pool);
  const auto add_rope = [&](const auto& op) {
    if constexpr (requires { op.rope; }) fingerprint.add_bytes(bytes_of(op.rope.frequencies)).add(op.rope.magnitude);
  };
  for (const Op& op : plan.ops) {
    fingerprint.add(op.index());
    std::visit(add_rope, op);
  }
}

}  // namespace

// The context, the count of sequences, the chunk size and the thread count change no bit, so they are left out.
Digest cache_identity(const Checkpoint& checkpoint, const Workload& model, const Backend& backend,
                      const BackendOptions& options) {
  Fingerprint fingerprint;
  fingerprint.add_bytes(os::build_id());
  fingerprint.add_text(backend.device().identity);
  for (const std::string& feature : options.disabled) fingerprint.add_text(feature);
  for (const KernelChoice& kernel : backend.assess(*model.plan, model.limits).kernels)
    fingerprint.add_text(kernel.prompt);
  add_plan(fingerprint, *model.plan);
  fingerprint.add_bytes(bytes_of(model.limits.split));  // which orders the bytes of a page

  ThreadPool threads(usable_processors());
  for (const MappedFile* file : model.plan->files) add_file(fingerprint, *file, threads);
  add_settings(fingerprint, checkpoint.settings().entries());
  add_settings(fingerprint, checkpoint.overrides().by_key);
  add_settings(fingerprint, checkpoint.overrides().of_family);
  fingerprint.add_text(checkpoint.side_file("config.json").value_or(""));
  return fingerprint.digest();
}

}  // namespace sluice
