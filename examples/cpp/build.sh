#!/usr/bin/env bash
# build.sh PREFIX OUT: compiles the example against a folder that holds onnxruntime and nlohmann/json, such as
#     micromamba create -p PREFIX -c conda-forge 'onnxruntime-cpp=*=*cpu' nlohmann_json
set -euo pipefail
prefix=$(realpath "${1:?usage: build.sh PREFIX OUT}")
"${CXX:-g++}" -std=c++17 -Wall -Wextra "$(dirname "$0")/run_bundle.cpp" -o "${2:?usage: build.sh PREFIX OUT}" \
    -isystem "$prefix/include" -isystem "$prefix/include/onnxruntime" \
    -isystem "$prefix/include/onnxruntime/core/session" \
    -L "$prefix/lib" -Wl,-rpath,"$prefix/lib" -lonnxruntime
