# Installs the groups of dependencies.txt into the user's cache. Sourced by ./run.

cache=${ORTRAIN_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ortrain}

# The package specifications of one group, a line each.
specifications() {
  awk -v group="[$1]" '/^\[/ { inside = ($0 == group); next } inside && NF && !/^#/' "$root/dependencies.txt"
}

create_environment() {
  local prefix=$1 tool
  shift
  for tool in micromamba mamba conda; do
    if command -v "$tool" >/dev/null; then
      "$tool" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
      return
    fi
  done
  if ! command -v python3 >/dev/null; then
    echo "run: the dependencies need one of micromamba, mamba, conda or python3 on the path." >&2
    return 1
  fi
  python3 -m pip install --quiet --upgrade --target "$cache/rattler" "py-rattler==0.30.0"
  PYTHONPATH="$cache/rattler" python3 "$root/scripts/install_with_rattler.py" "$prefix" "$@"
}

# Makes $cache/GROUP hold what dependencies.txt lists for the group.
provide() {
  local prefix=$cache/$1 wanted packages
  wanted=$(specifications "$1")
  [[ -f $prefix/.installed && $(<"$prefix/.installed") == "$wanted" ]] && return
  mkdir -p "$cache"
  (
    flock 9
    [[ -f $prefix/.installed && $(<"$prefix/.installed") == "$wanted" ]] && exit
    echo "Installing the $1 dependencies into $prefix"
    rm -rf "$prefix"
    mapfile -t packages <<<"$wanted"
    create_environment "$prefix" "${packages[@]}"
    echo "$wanted" >"$prefix/.installed"
  ) 9>"$cache/$1.lock" >&2
}
