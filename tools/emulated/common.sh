# What the scripts beside this share. Each has a folder under $BROGRAPH_EMULATED, which is `.emulated` by default.
project=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
home=${BROGRAPH_EMULATED:-$project/.emulated}/$1
version=3.11

require() {
    for command in micromamba "$@"; do
        hash "$command" 2>/dev/null || { echo "$0 needs $command: see the top of that file." >&2 && exit 1; }
    done
}

# Takes the platform as conda-forge and as uv name it, the folder of packages, and an extra.
install_python() {
    micromamba create --quiet --yes --prefix "$home/python" --platform "$1" --override-channels --channel conda-forge "python=$version"
    # pip would choose the dependencies for the system that it runs on.
    python3 -m venv "$home/installer"
    "$home/installer/bin/pip" install --quiet uv
    "$home/installer/bin/uv" pip install --quiet --python "$home/installer/bin/python" --python-platform "$2" \
        --python-version "$version" --only-binary :all: --target "$home/python/$3" \
        --requirements "$project/pyproject.toml" --extra "$4"
}

# Calls the script's `set_up`, unless that has been done for these dependencies.
set_up_once() {
    if ! cmp --silent "$project/pyproject.toml" "$home/pyproject.toml"; then
        rm -rf "$home"
        mkdir -p "$home"
        set_up >&2
        cp "$project/pyproject.toml" "$home"
    fi
}
