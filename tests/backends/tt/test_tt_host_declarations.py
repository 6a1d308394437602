"""The C++ that is made from `_layout.py` must lay a struct out as the host flattens it."""

import os
import subprocess

from sampling_tt._declarations import source_of, words_of
from sampling_tt._layout import Arguments, Buffer, Tiles, TokenScope

READER = """
#include <cstdio>
using namespace sampling;
const uint32_t kWords[] = {%s};
static_assert(sizeof(kWords) == sizeof(Arguments));
int main() {
    Arguments arguments;
    __builtin_memcpy(&arguments, kWords, sizeof(kWords));
    std::printf("%%u %%u %%u %%d %%d",
                arguments.vocab_size, arguments.raw.buffer.page_size, arguments.appended_count,
                arguments.scope == TokenScope::kOwnShard, Real{-1, kZeroExponent}.exponent < 0);
}
"""


def test_a_kernel_reads_the_arguments_that_the_host_gave(tmp_path):
    arguments = Arguments(
        vocab_size=11, raw=Tiles(Buffer(page_size=22)), appended_count=33, scope=TokenScope.OWN_SHARD
    )
    reader, program = tmp_path / "reader.cpp", tmp_path / "reader"
    reader.write_text(READER % ", ".join(map(str, words_of(arguments))))
    compiler = [os.environ.get("CXX", "g++"), "-std=c++17", "-xc++", "-", "-o", program]
    subprocess.run(compiler, input=source_of(reader), text=True, check=True)
    assert subprocess.check_output([program], text=True) == "11 22 33 1 1"
