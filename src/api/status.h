#pragma once

#include <string>

#include "base/error.h"
#include "sluice/sluice.h"

namespace sluice::api {

// Within a catch block: makes the exception the thread's last error. Returns its own status, or else `failure`.
int report_exception(int failure) noexcept;

// No exception crosses the C boundary.
template <class Body>
int guarded(int failure, const Body& body) noexcept {
  try {
    body();
    return SLUICE_OK;
  } catch (...) {
    return report_exception(failure);
  }
}

// A failure whose status does not follow from the stage at which it is thrown.
class StatusError : public Error {
 public:
  StatusError(int code, const std::string& message) : Error(message), status(code) {}

  int status;
};

inline void require_room(size_t needed, size_t capacity) {
  if (needed <= capacity) return;
  throw StatusError(SLUICE_BUFFER_TOO_SMALL, fmt::format("capacity is {}, and the result needs {}", capacity, needed));
}

}  // namespace sluice::api
