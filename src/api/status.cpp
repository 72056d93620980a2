#include "api/status.h"

#include <array>
#include <cstdio>
#include <new>

#include "base/log.h"
#include "engine/request.h"
#include "setup/embedder.h"
#include "setup/option_value.h"

namespace sluice::api {
namespace {

thread_local std::array<char, 2048> last_error{};

int report(int status, const char* message) {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

}  // namespace

int report_exception(int failure) noexcept {
  try {
    throw;
  } catch (const StatusError& error) {
    return report(error.status, error.what());
  } catch (const UsageError& error) {
    return report(SLUICE_BAD_SETTING, error.what());
  } catch (const PromptTooLong& error) {
    return report(SLUICE_PROMPT_TOO_LONG, error.what());
  } catch (const TextTooLong& error) {
    return report(SLUICE_PROMPT_TOO_LONG, error.what());
  } catch (const EmbeddingFailed& error) {
    return report(SLUICE_DEVICE_ERROR, error.what());
  } catch (const Unavailable& error) {
    return report(SLUICE_DEVICE_ERROR, error.what());
  } catch (const std::bad_alloc&) {
    return report(SLUICE_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return report(failure, error.what());
  } catch (...) {
    return report(failure, "an unknown exception");
  }
}

}  // namespace sluice::api

const char* sluice_version() { return SLUICE_VERSION; }

const char* sluice_last_error() { return sluice::api::last_error.data(); }

void sluice_set_log(sluice_log_callback callback, void* user_data) {
  using sluice::log::Level;
  if (callback == nullptr) return sluice::log::set_sink({});
  sluice::log::set_sink([=](Level level, std::string_view line) {
    callback(user_data, level == Level::Warning ? SLUICE_LOG_WARNING : SLUICE_LOG_INFO, std::string(line).c_str());
  });
}
