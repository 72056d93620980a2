# What the scripts share: installing and building. Nothing here writes to standard output.
# shellcheck shell=bash

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)
build=$root/build
venv=${SLUICE_VENV:-$root/.venv}

say() { echo "$*" >&2; }
die() {
  say "$*"
  exit 1
}
has() { command -v "$1" >/dev/null; }

# Runs a command, and shows what it printed only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1 </dev/null) && return
  say "$output"
  die "failed: $*"
}

is_installed() { [[ $(dpkg-query -W -f=' ${db:Status-Status}' "$1" 2>/dev/null) == *' installed'* ]]; }

# Each argument is PACKAGE, or PACKAGE=PROGRAM where that program from any source will do.
install_packages() {
  has dpkg-query || return 0 # elsewhere, CMake names what is missing
  local need missing=() as_root=()
  for need; do
    if [[ $need == *=* ]]; then has "${need#*=}"; else is_installed "$need"; fi || missing+=("${need%=*}")
  done
  ((${#missing[@]})) || return 0
  say "Installing ${missing[*]}"
  if ((EUID != 0)); then
    { has sudo && sudo true; } || die "That needs root. Run as root: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  # One unreachable source fails the update, though the others may have all that is needed.
  "${as_root[@]}" apt-get update -qq >&2 </dev/null || true
  quietly "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y --no-install-recommends -o DPkg::Lock::Timeout=300 "${missing[@]}"
}

# Installs what the build needs, and any further packages given.
install_build_packages() {
  # Beast must be 1.81 or later, and Debian 12's default is 1.74.
  local boost=libboost-dev
  if grep -qsx 'VERSION_CODENAME=bookworm' /etc/os-release; then boost=libboost1.81-dev; fi
  install_packages g++=g++ cmake=cmake ninja-build=ninja pkgconf=pkg-config ca-certificates "$boost" \
    libcurl4-openssl-dev libedit-dev libfmt-dev libpcre2-dev libssl-dev libutf8proc-dev libxxhash-dev \
    libjpeg-dev libpng-dev libwebp-dev nlohmann-json3-dev libjs-highlight.js libjs-katex libjs-marked "$@"
}

install_test_packages() { install_build_packages python3=python3 libgmock-dev libgtest-dev "$@"; }

make_venv() {
  [[ ! -x $venv/bin/pip ]] || return 0
  python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
  quietly python3 -m venv "$venv"
}

# Installs a requirements file into the virtual environment, unless that very file is installed already.
install_python() {
  local stamp
  stamp=$venv/installed-$(basename "$1")
  cmp -s "$1" "$stamp" && return
  make_venv
  say "Installing ${1#"$root"/} into $venv"
  quietly "$venv/bin/python" -m pip install --no-compile -r "$1"
  cp "$1" "$stamp"
}

# Prints why this nvcc cannot build for this machine's driver and for GPUs of the generations given, if it cannot.
nvcc_problem() {
  local nvcc=$1 version driver gpu
  shift
  version=$("$nvcc" --version | sed -n 's/.*release \([0-9]*\.[0-9]*\).*/\1/p')
  driver=$({ nvidia-smi 2>/dev/null || true; } | sed -n 's/.*CUDA [A-Z ]*Version: *\([0-9]*\).*/\1/p')
  if [[ $version ]] && ((${version%.*} * 100 + ${version#*.} < 1204)); then
    echo "$nvcc is CUDA $version, which is too old; install a CUDA toolkit from 12.4 on"
  elif [[ $version && $driver ]] && ((${version%.*} > driver)); then
    echo "$nvcc is CUDA $version, and the driver supports $driver; update the driver, or install a CUDA $driver toolkit"
  else
    for gpu; do
      grep -qx "sm_$gpu" <("$nvcc" --list-gpu-code) && continue
      echo "$nvcc is too old for it; install a newer CUDA toolkit"
      break
    done
  fi
}

# Prints $CUDACXX, or else the first nvcc that has no problem with the GPU generations given, or else the first of all.
find_nvcc() {
  local nvcc first='' toolkits=${toolkits_folder:-/usr/local} candidates
  mapfile -t candidates < <(printf '%s\n' "$toolkits"/cuda-*/bin/nvcc | sort -rV)
  candidates=(nvcc "$toolkits/cuda/bin/nvcc" "${candidates[@]}")
  [[ -z ${CUDACXX:-} ]] || candidates=("$CUDACXX")
  for nvcc in "${candidates[@]}"; do
    nvcc=$(command -v "$nvcc") || continue
    [[ $(nvcc_problem "$nvcc" "$@") ]] || { echo "$nvcc" && return; }
    first=${first:-$nvcc}
  done
  [[ $first ]] && echo "$first"
}

# This machine's NVIDIA GPUs, as 86 for compute capability 8.6.
gpu_generations() {
  { nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null || true; } |
    sed -n 's/^\([0-9]*\)\.\([0-9]\)$/\1\2/p' | sort -nu
}

# Sets `backend_options` to the CMake options for the back ends that this machine can use.
choose_backends() {
  local gpu gpus nvcc problem architectures=''
  gpus=$(gpu_generations)
  for gpu in $gpus; do
    if ((gpu < 80)); then
      say "warning: building without the sm_$gpu GPU: the CUDA back end needs sm_80 or later"
    elif ! nvcc=$(find_nvcc "${gpus##*[!0-9]}"); then # one for them all, chosen for the newest
      say "warning: building without the sm_$gpu GPU: there is no nvcc; install the CUDA toolkit"
    elif problem=$(nvcc_problem "$nvcc" "$gpu") && [[ $problem ]]; then
      say "warning: building without the sm_$gpu GPU: $problem"
    else
      ((gpu != 90)) || gpu=90a # for Hopper's own instructions
      architectures+=${architectures:+;}$gpu
    fi
  done
  backend_options=(-DSLUICE_CUDA=OFF)
  [[ $architectures ]] || return 0
  backend_options=(-DSLUICE_CUDA=ON "-DCMAKE_CUDA_COMPILER=$nvcc" "-DCMAKE_CUDA_ARCHITECTURES=$architectures")
}

# Whether the machine has a GPU that the back ends in `backend_options` leave idle.
has_gpu_for_vulkan() {
  local node vendor served=none
  [[ ${backend_options[0]} == -DSLUICE_CUDA=OFF ]] || served=0x10de
  if [[ $served == none && $(gpu_generations) ]]; then return 0; fi
  for node in "${drm_folder:-/sys/class/drm}"/renderD*/device; do
    [[ -d $node ]] || continue
    vendor=$(cat "$node/vendor" 2>/dev/null) || return 0 # not on PCI: a mobile GPU
    if [[ $vendor != "$served" && $vendor =~ ^0x(1002|8086|10de)$ ]]; then return 0; fi
  done
  return 1
}

# Whether sluice with these arguments needs the Vulkan back end, which adds a minute or two to the first build.
wants_vulkan() { [[ " $* " =~ \ --device[\ =]vulkan ]] || has_gpu_for_vulkan; }

has_cooperative_matrices() {
  "$1" --target-env=vulkan1.2 -fshader-stage=compute -o - - &>/dev/null \
    <<<$'#version 460\n#extension GL_KHR_cooperative_matrix : require\nvoid main() {}'
}

# Prints the path of a glslc that has cooperative matrices, which Debian 12's lacks. If there is none, and micromamba
# is installed, that fetches one. Failing that, it prints the one on the path, if any, and CMake gives a notice.
find_glslc() {
  local glslc configured fetched=${shaderc_folder:-$root/.cache/shaderc}
  configured=$(sed -n 's/^SLUICE_GLSLC:[A-Z]*=//p' "$build/CMakeCache.txt" 2>/dev/null) || true
  for glslc in "$configured" "${VULKAN_SDK:+$VULKAN_SDK/bin/glslc}" glslc "$fetched/bin/glslc"; do
    if has_cooperative_matrices "$glslc"; then command -v "$glslc" && return; fi
  done
  # One try, so that a machine without a network does not wait at every run.
  if has micromamba && [[ ! -e $fetched.tried ]] && mkdir -p "${fetched%/*}" && touch "$fetched.tried"; then
    say "Fetching conda-forge's shaderc into $fetched, for a glslc that has cooperative matrices"
    if timeout 300 micromamba create -y -p "$fetched" --override-channels -c conda-forge shaderc \
      &>"$fetched.tried" </dev/null && has_cooperative_matrices "$fetched/bin/glslc"; then
      rm "$fetched.tried"
      echo "$fetched/bin/glslc" && return
    fi
    say "warning: that failed, so prompts on Vulkan will be slower; $fetched.tried says why; delete it to try again"
  fi
  command -v glslc || true
}

# Whether the machine has a GPU that Mesa drives, and no Vulkan driver for it.
lacks_mesa() {
  local vendors drivers
  vendors=$(cat "${drm_folder:-/sys/class/drm}"/renderD*/device/vendor 2>/dev/null) || true
  drivers=$(ls "${icd_folder:-/usr/share/vulkan/icd.d}" "${icd_folder:-/etc/vulkan/icd.d}" 2>/dev/null) || true
  [[ $vendors =~ 0x1002 && ! $drivers =~ radeon|amd ]] || [[ $vendors =~ 0x8086 && ! $drivers =~ intel ]]
}

# Prints the manifest of a lavapipe that has cooperative matrices, which Debian 12's lacks, if micromamba can fetch one.
find_coopmat_lavapipe() {
  local fetched=$root/.cache/lavapipe
  if [[ ! -d $fetched/share/vulkan ]] && has micromamba; then
    say "Fetching conda-forge's mesa-lavapipe into $fetched, to test the cooperative-matrix shaders"
    timeout 300 micromamba create -y -p "$fetched" --override-channels -c conda-forge 'mesa-lavapipe>=26' \
      &>/dev/null </dev/null || true
  fi
  find "$fetched/share/vulkan/icd.d" -name 'lvp_icd*.json' 2>/dev/null || true
}

add_vulkan() {
  local glslc
  if lacks_mesa; then set -- mesa-vulkan-drivers "$@"; fi
  install_packages glslc=glslc libvulkan-dev "$@"
  glslc=$(find_glslc)
  backend_options+=(-DSLUICE_VULKAN=ON ${glslc:+"-DSLUICE_GLSLC=$glslc"})
}

# Configures the build folder with -DNAME=VALUE options, unless it has them already.
configure() {
  local option current=true
  for option; do
    option=${option#-D}
    grep -qsx "${option%%=*}:[A-Z]*=${option#*=}" "$build/CMakeCache.txt" || current=false
  done
  if $current && [[ -f $build/build.ninja || -f $build/Makefile ]]; then return; fi
  [[ -f $build/CMakeCache.txt ]] || set -- -DSLUICE_PRECOMPILE=ON "$@"
  CMAKE_GENERATOR=Ninja quietly cmake -S "$root" -B "$build" "$@"
}

# Builds a target. A terminal sees the progress of the first build; otherwise only a failure is shown.
build_target() {
  local memory_gib jobs
  # A compiler takes up to about 1 GiB.
  memory_gib=$(awk '/^MemAvailable/ { print int($2 / 1048576) }' /proc/meminfo)
  jobs=$(nproc)
  ((jobs <= memory_gib)) || jobs=$((memory_gib > 0 ? memory_gib : 1))
  local command=(cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$jobs}" --target "$1")
  if [[ -x $build/bin/sluice ]]; then
    quietly "${command[@]}"
  else
    say "Building sluice in $build; this takes a few minutes, once"
    if [[ -t 2 ]]; then "${command[@]}" >&2 </dev/null; else quietly "${command[@]}"; fi
  fi
}
