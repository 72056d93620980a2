#include "cli/foreign_flags.h"

#include <array>
#include <string_view>

#include "base/error.h"
#include "base/log.h"

namespace sluice::cli {
namespace {

enum class Treatment { Switch, Valued, OnOrOff, Refused };

struct ForeignFlags {
  std::string_view spellings;  // each between spaces
  Treatment treatment;
  std::string_view reason;
};

constexpr std::string_view kNotNeeded = "sluice has no need of it";
constexpr std::string_view kOneLog = "the log is always the same, on standard error";

constexpr auto kForeignFlags = std::to_array<ForeignFlags>({
    {" --jinja ", Treatment::Switch, "the model's own chat template is always used"},
    {" -fa --flash-attn ", Treatment::OnOrOff, "attention is always fused"},
    {" -b --batch-size ", Treatment::Valued, "-ub alone sets the tokens in a step"},
    {" -tb --threads-batch ", Treatment::Valued, "-t sets the threads for all work"},
    {" --mmap --no-mmap --mlock -dio --direct-io -ndio --no-direct-io --repack -nr --no-repack --no-host ",
     Treatment::Switch, "sluice chooses how to read the weights"},
    {" -cb --cont-batching ", Treatment::Switch, "batching is always continuous"},
    {" --cache-reuse ", Treatment::Valued, "cached prefixes are always reused"},
    {" --no-context-shift ", Treatment::Switch, "a context is never shifted"},
    {" -fit --fit ", Treatment::OnOrOff, "what no flag sets is always fitted to memory"},
    {" -fitt --fit-target -fitc --fit-ctx ", Treatment::Valued, "--vram caps memory, and -c sets the context"},
    {" -v --verbose --log-verbose --verbose-prompt --log-disable --log-prefix --log-timestamps ", Treatment::Switch,
     kOneLog},
    {" -lv --verbosity --log-verbosity --log-file ", Treatment::Valued, kOneLog},
    {" -cnv --conversation -st --single-turn -i --interactive --no-display-prompt --simple-io --no-warmup --no-perf "
     "--swa-full --no-mmproj --no-escape --warmup --perf -kvo --kv-offload --op-offload --no-op-offload ",
     Treatment::Switch, kNotNeeded},
    {" -co --color --log-colors ", Treatment::OnOrOff, kNotNeeded},
    {" --keep --numa --prio --poll -dt --defrag-thold -ngld --gpu-layers-draft --n-gpu-layers-draft -cd "
     "--ctx-size-draft --draft-p-min --cpu-strict ",
     Treatment::Valued, kNotNeeded},
    {" --metrics --webui --no-webui --slots --no-slots --props --cache-prompt ", Treatment::Switch,
     "the server's routes and its prompt cache are always the same"},
    {" --reasoning-format ", Treatment::Valued, "reasoning is always kept apart from content"},
    {" --threads-http -sps --slot-prompt-similarity --slot-save-path -ctxcp --ctx-checkpoints ", Treatment::Valued,
     kNotNeeded},
    {" --ssl-key-file --ssl-cert-file ", Treatment::Refused, "put a proxy such as HAProxy in front for TLS"},
    {" --embedding --embeddings --rerank --reranking ", Treatment::Refused, "sluice only generates text"},
    {" --context-shift ", Treatment::Refused, "a context is never shifted; raise -c instead"},
    {" --lora --lora-scaled --control-vector ", Treatment::Refused, "merge the adapter into the model instead"},
    {" -mm --mmproj --image ", Treatment::Refused, "sluice reads text only"},
    {" -ot --override-tensor -ts --tensor-split -sm --split-mode -mg --main-gpu -nkvo --no-kv-offload --rpc ",
     Treatment::Refused, "a model runs on one device; -ngl, --cpu-moe and -ncmoe keep weights in RAM"},
    {" --rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx --override-kv ",
     Treatment::Refused, "a model runs with the settings in its own files"},
    {" --mirostat --typical --dry-multiplier --xtc-probability --dynatemp-range --top-nsigma --samplers ",
     Treatment::Refused, "the samplers are --temp, --top-k, --top-p, --min-p and the three penalties"},
    {" --grammar --grammar-file -j --json-schema ", Treatment::Refused,
     "send a JSON schema with a request to `sluice serve`"},
    {" --chat-template ", Treatment::Refused, "give a Jinja file with --chat-template-file"},
    {" -hff --hf-file -hft --hf-token --offline ", Treatment::Refused,
     "use -hf REPO:QUANT, and set HF_TOKEN or HF_HUB_OFFLINE"},
});

}  // namespace

size_t skip_foreign_flag(const std::vector<std::string>& words, size_t index) {
  const std::string flag = words[index].substr(0, words[index].find('='));
  if (!flag.starts_with('-') || flag.find(' ') != std::string::npos) return 0;
  for (const ForeignFlags& flags : kForeignFlags) {
    if (flags.spellings.find(' ' + flag + ' ') == std::string_view::npos) continue;
    require(flags.treatment != Treatment::Refused, "{} is not supported: {}", flag, flags.reason);
    log::info("{} has no effect: {}", flag, flags.reason);
    if (flag != words[index] || index + 1 == words.size()) return 1;
    const bool value_follows = flags.treatment == Treatment::Valued ||
                               (flags.treatment == Treatment::OnOrOff && !words[index + 1].starts_with('-'));
    return value_follows ? 2 : 1;
  }
  return 0;
}

}  // namespace sluice::cli
