// What libFuzzer calls. SLUICE_FUZZ_TARGET picks the target.

#include <cstdint>
#include <map>

#include "base/log.h"
#include "fuzz/targets.h"

namespace sluice::fuzz {
namespace {

using Target = void (*)(std::string_view);

Target chosen_target() {
  const std::map<std::string_view, Target> targets{{"gguf", open_gguf},        {"safetensors", open_safetensors},
                                                   {"config", open_config},    {"tokenizer", open_tokenizer},
                                                   {"jinja", render_template}, {"reply", read_reply},
                                                   {"schema", follow_schema},  {"request", answer_request},
                                                   {"presets", read_presets},  {"image", read_image}};
  log::set_sink([](log::Level /*level*/, std::string_view /*line*/) {});
  const char* name = std::getenv("SLUICE_FUZZ_TARGET");
  promise(name != nullptr && targets.contains(name), "SLUICE_FUZZ_TARGET names a target");
  return targets.at(name);
}

}  // namespace
}  // namespace sluice::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const sluice::fuzz::Target target = sluice::fuzz::chosen_target();
  sluice::fuzz::attempt([&] { target({reinterpret_cast<const char*>(data), size}); });
  return 0;
}
