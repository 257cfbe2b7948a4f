# Runs on the host, in the unpacked archive: sh install.sh BASE CODE ENVIRONMENT MARKER
# The archive holds the code and, if libraries are missing, uv with the requirements and their pins.
set -eu
base=$1 code=$1/code/$2 environment=$1/environments/$3 marker=$4
python=$environment/bin/python

if [ ! -e "$code" ]; then
    mkdir -p "$base/code"
    mv code "$code"
fi
[ -e uv ] || exit 0
mv uv "$base/uv"

driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2> /dev/null | head -n 1)
case $driver in [0-9]*) driver=${driver%%.*} ;; *) driver= ;; esac

# uv downloads a Python if the host has none of these.
make_environment() {
    "$base/uv" venv --quiet --clear --no-project --python '>=3.11,<3.14' "$@" "$environment"
}
[ -x "$python" ] || make_environment

# Triton compiles its launchers, with a C compiler and Python's headers.
if [ -n "$driver" ]; then
    headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
    [ -e "$headers/Python.h" ] || make_environment --managed-python
    if ! command -v cc > /dev/null && ! command -v gcc > /dev/null; then
        echo "This machine has no C compiler, which Triton needs. Install gcc on it." >&2
        exit 1
    fi
fi

# The package index has torch for CUDA 13, which needs driver 580. For an older one, uv picks a build.
if [ -n "$driver" ] && [ "$driver" -lt 580 ]; then
    export UV_TORCH_BACKEND="${UV_TORCH_BACKEND:-auto}"
fi

# uv keeps the versions of an existing output file, but for those that this Python cannot take.
"$base/uv" pip compile --quiet --python "$python" requirements.txt --output-file constraints.txt
"$base/uv" pip install --quiet --python "$python" -r constraints.txt
: > "$environment/$marker"
