#include "base/os/mapping_guard.h"

#include <sys/mman.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <mutex>

namespace sluice::os {

// The handler may walk the list at any time and cannot take a lock, so records are reused and never freed.
struct MappingGuard::Record {
  std::atomic<const std::byte*> begin = nullptr;  // null while it guards nothing
  std::atomic<size_t> size = 0;
  std::atomic<bool> has_faulted = false;
  bool is_taken = false;
  Record* next = nullptr;
};

namespace {

using Record = MappingGuard::Record;

std::mutex records_mutex;  // of all but the handler
std::atomic<Record*> records = nullptr;
struct sigaction earlier_action;

bool absorb_fault(const void* address) {
  for (Record* record = records; record != nullptr; record = record->next) {
    const std::byte* begin = record->begin;
    const size_t size = record->size;
    if (begin == nullptr || reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(begin) >= size) continue;
    record->has_faulted = true;
    constexpr int kZeros = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    return mmap(const_cast<std::byte*>(begin), size, PROT_READ, kZeros, -1, 0) != MAP_FAILED;
  }
  return false;
}

void on_bus_error(int signal, siginfo_t* info, void* context) {
  const bool is_fault = info->si_code > 0;  // and not sent by kill
  if (is_fault && absorb_fault(info->si_addr)) return;
  if (earlier_action.sa_handler == SIG_DFL || earlier_action.sa_handler == SIG_IGN) {
    sigaction(signal, &earlier_action, nullptr);
    std::raise(signal);
  } else if ((earlier_action.sa_flags & SA_SIGINFO) != 0) {
    earlier_action.sa_sigaction(signal, info, context);
  } else {
    earlier_action.sa_handler(signal);
  }
}

Record* take_record() {
  const std::lock_guard lock(records_mutex);
  if (records == nullptr) {
    struct sigaction action {};
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    action.sa_sigaction = on_bus_error;
    sigaction(SIGBUS, &action, &earlier_action);
  }
  Record* record = records;
  while (record != nullptr && record->is_taken) record = record->next;
  if (record == nullptr) {
    record = new Record{.next = records};
    records = record;
  }
  record->is_taken = true;
  return record;
}

}  // namespace

MappingGuard::MappingGuard(std::span<const std::byte> mapping) : record_(take_record()) {
  record_->has_faulted = false;
  record_->size = mapping.size();
  record_->begin = mapping.data();
}

MappingGuard::~MappingGuard() {
  const std::lock_guard lock(records_mutex);
  record_->begin = nullptr;
  record_->is_taken = false;
}

bool MappingGuard::has_faulted() const { return record_->has_faulted; }

}  // namespace sluice::os
