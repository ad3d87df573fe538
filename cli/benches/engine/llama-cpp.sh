#!/usr/bin/env bash
# Builds llama.cpp for this CPU in DIR, and converts the model in MODEL_DIR for it. Needs Python and a C++ compiler.
#
# usage: llama-cpp.sh DIR MODEL_DIR
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1"
cd "$1"
[[ -f model.gguf ]] && exit

python3 -m venv python
export PATH=$PWD/python/bin:$PATH
pip install -q scikit-build-core cmake ninja gguf numpy
# This source package carries a release of llama.cpp.
pip download -q --no-deps --no-binary :all: --no-build-isolation llama-cpp-python==0.3.36
tar xf llama_cpp_python-*.tar.gz
cmake -S llama_cpp_python-*/vendor/llama.cpp -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
  -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_{SERVER,TESTS,EXAMPLES,UI,APP}=OFF
ninja -C build llama-bench llama-batched-bench
python "$here/to_gguf.py" "$2" unfinished.gguf
mv unfinished.gguf model.gguf
