#include "backend/cuda/gqa.h"

#include <cmath>
#include <cstdlib>

#include "api/status.h"
#include "api/structs.h"
#include "backend/devices.h"
#include "base/error.h"

namespace sluice::api {
namespace {

#ifdef SLUICE_CUDA
using cuda::gqa;
using cuda::gqa_workspace_size;
#else
constexpr const char* kNotBuilt = "this build of libsluice has no CUDA back end; build with -DSLUICE_CUDA=ON";
size_t gqa_workspace_size(const sluice_gqa_args& /*args*/) { fail("{}", kNotBuilt); }
void gqa(const sluice_gqa_args& /*args*/, const BackendOptions& /*options*/) { fail("{}", kNotBuilt); }
#endif

// Positions and the blocks of a launch are counted in 32 bits. Offsets are not.
constexpr int64_t kMostRows = int64_t{1} << 30;
constexpr int kMostHeads = 16384;

void check_shapes(const sluice_gqa_args& args) {
  require(args.dtype == SLUICE_F16 || args.dtype == SLUICE_BF16, "dtype is {}, not 0 (F16) or 1 (BF16)", args.dtype);
  require(args.batch > 0 && args.tokens > 0, "batch ({}) and tokens ({}) must be positive", args.batch, args.tokens);
  require(args.kv_heads > 0 && args.heads > 0 && args.heads % args.kv_heads == 0 && args.heads <= kMostHeads,
          "heads ({}) must be a positive multiple of kv_heads ({}), up to {}", args.heads, args.kv_heads, kMostHeads);
  require(args.head_size > 0 && args.head_size % 8 == 0 && args.head_size <= 256,
          "head_size is {}, not a multiple of 8 up to 256", args.head_size);
  require(int64_t{args.batch} * args.tokens <= kMostRows / args.heads, "batch * tokens * heads is above 2^30");
}

void check_settings(const sluice_gqa_args& args) {
  require(args.present_capacity > 0 && args.present_capacity <= kMostRows, "present_capacity is {}, not from 1 to 2^30",
          args.present_capacity);
  require(args.past_capacity >= 0, "past_capacity is {}", args.past_capacity);
  require(args.window >= 0, "window is {}; 0 means all keys", args.window);
  for (const auto& [name, value] :
       {std::pair{"scale", args.scale}, {"softcap", args.softcap}, {"norm_epsilon", args.norm_epsilon}}) {
    require(std::isfinite(value) && value >= 0, "{} is {}, and must be finite and not negative", name, value);
  }
  require(
      args.cos == nullptr || (args.rotary_size > 0 && args.rotary_size % 2 == 0 && args.rotary_size <= args.head_size),
      "rotary_size is {}, not an even number from 2 to head_size ({})", args.rotary_size, args.head_size);
  require(args.cos != nullptr || args.rotary_size == 0, "rotary_size is {}, but cos and sin are null",
          args.rotary_size);
}

void check_tensors(const sluice_gqa_args& args) {
  struct Tensor {
    const char* name;
    const void* data;
    bool required;
    size_t alignment = 16;
  };
  for (const Tensor& tensor : std::initializer_list<Tensor>{
           {"q", args.q, true},
           {"k", args.k, args.v != nullptr},
           {"v", args.v, args.k != nullptr},
           {"past_k", args.past_k, args.past_v != nullptr},
           {"past_v", args.past_v, args.past_k != nullptr},
           {"present_k", args.present_k, true},
           {"present_v", args.present_v, true},
           {"past_lengths", args.past_lengths, true, sizeof(int32_t)},
           {"total_lengths", args.total_lengths, true, sizeof(int32_t)},
           {"position_ids", args.position_ids, false, sizeof(int64_t)},
           {"cos", args.cos, args.sin != nullptr, 2},
           {"sin", args.sin, args.cos != nullptr, 2},
           {"q_norm", args.q_norm, false},
           {"k_norm", args.k_norm, false},
           {"out", args.out, true},
           {"workspace", args.workspace, true},
       }) {
    require(tensor.data != nullptr || !tensor.required, "{} is null", tensor.name);
    require(reinterpret_cast<uintptr_t>(tensor.data) % tensor.alignment == 0, "{} is not aligned to {} bytes",
            tensor.name, tensor.alignment);
  }
  const bool shared = args.past_k == args.present_k || args.past_v == args.present_v;
  require(!shared || args.past_capacity == args.present_capacity,
          "past and present share a buffer, but past_capacity is {} and present_capacity {}", args.past_capacity,
          args.present_capacity);
}

}  // namespace
}  // namespace sluice::api

size_t sluice_gqa_workspace_size(const sluice_gqa_args* args) {
  using namespace sluice::api;
  size_t bytes = 0;
  guarded(SLUICE_INVALID_ARGUMENT, [&] {
    const sluice_gqa_args given = read_struct(args, "args");
    check_shapes(given);
    bytes = gqa_workspace_size(given);
  });
  return bytes;
}

int sluice_gqa(const sluice_gqa_args* args) {
  using namespace sluice;
  using namespace sluice::api;
  sluice_gqa_args given{};
  BackendOptions options;
  const int status = guarded(SLUICE_INVALID_ARGUMENT, [&] {
    given = read_struct(args, "args");
    check_shapes(given);
    check_settings(given);
    check_tensors(given);
    const size_t needed = gqa_workspace_size(given);
    require(given.workspace_size >= needed, "workspace_size is {}, and these shapes need {}", given.workspace_size,
            needed);
    if (const char* disabled = std::getenv("SLUICE_DISABLE")) disable_features(options, disabled);
  });
  return status != SLUICE_OK ? status : guarded(SLUICE_DEVICE_ERROR, [&] { gqa(given, options); });
}
