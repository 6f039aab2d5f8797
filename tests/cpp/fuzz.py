"""Builds the rule engine with libFuzzer, ASan and UBSan, and runs it. Needs clang.

Arguments go to libFuzzer. Without any, it runs for a minute.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FLAGS = ["-std=c++20", "-gline-tables-only", "-fsanitize=fuzzer,address,undefined"]
FOLDERS = ["notation", "plan", "program", "clauses"]
SEEDS = [
    "x[b s _], w[f _] -> sum[b s _]; whole s; keep w; like x; random",
    "x[m (2 f)], t[_] -> [(f m)]; like x; const t; scratch x; n[-1] = size(m); n[0] += offset(f)",
    "x[m] -> []; collective m; backward whole",
    "a[...], b[...] -> [...]; linear a+b",
    "x[... v@dim ...] -> [... v ...]; collective v",
    "x[m k], w[n k], bias[n] -> sum[m n]; linear x, w; once bias",
    "x[b (2 f)] → [b f], mean[], max[b], min[f], same[_];",
    "q[b (h _) _], k[b h _] -> [b (h _) _]; heads = size(h); start += offset(b); plain k",
    "params[…], grads[…], lr[] ->; zip",
    "x[b (s 2) w] -> [b s w]; halo s(3, all); halo w(0, 1); c = bounds(s); n += offset(s of x)",
    "q[s h], k[s h], w[e] -> sum[s h]; halo s(2, 0) of k; i = index(e) else -1; like q",
    "k[s h _], v[s (h d)], m[_ h _ d] -> [s h d], last[_ h _ d]; linear v+m; c = bounds(s); "
    "carry m along s per c last if f else nothing",
]
WORDS = "-> ... → … sum mean max min same linear once size offset plain keep zip collective += _ @"
WORDS += " like whole random const scratch backward term [0] [-1]"
WORDS += " halo all of carry along per last if else nothing bounds index"


def run(folder, arguments):
    folder.mkdir(parents=True, exist_ok=True)
    harness, program = Path(__file__).with_name("fuzz_rules.cpp"), folder / "fuzz_rules"
    # As one translation unit, it builds in a third of the time.
    sources = [
        *(path for name in FOLDERS for path in sorted((ROOT / "csrc" / name).glob("*.cpp"))),
        harness,
    ]
    (folder / "all.cpp").write_text("".join(f'#include "{path}"\n' for path in sources))
    compiler = [os.environ.get("CLANGXX", "clang++"), *FLAGS, "-fno-sanitize-recover=all"]
    subprocess.run([*compiler, f"-I{ROOT / 'csrc'}", folder / "all.cpp", "-o", program], check=True)
    (corpus := folder / "corpus").mkdir(exist_ok=True)
    for i, seed in enumerate(SEEDS):
        (corpus / f"seed{i}").write_text(seed, encoding="utf-8")
    spelled = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in WORDS.split())
    (folder / "words").write_text("".join(f'"{word}"\n' for word in spelled))
    command = [program, "-dict=words", "-timeout=20", *arguments, corpus]
    return subprocess.run(command, cwd=folder, check=False).returncode


def has_clang():
    return shutil.which(os.environ.get("CLANGXX", "clang++")) is not None


if __name__ == "__main__":
    if not has_clang():
        sys.exit("clang++ was not found. Install clang and its sanitizer runtime, or set CLANGXX.")
    sys.exit(run(ROOT / "build/fuzz", sys.argv[1:] or ["-max_total_time=60"]))
