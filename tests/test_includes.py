"""Included files, as a C compiler would read them."""

import numpy as np
import pytest

from runtime.access.source import load_source

COUNT = "#ifdef V\n#undef V\n#define V 2\n#else\n#define V 1\n#endif\n"  # V says how often it was read


@pytest.mark.parametrize(
    ("top", "files", "expected"),
    [
        ('#include "sub/x.h"', {"sub/x.h": "#include <v.h>", "sub/v.h": "#define V 3", "v.h": "#define V 2"}, 2),
        ('#include "sub/x.h"', {"sub/x.h": '#include "v.h"', "sub/v.h": "#define V 3", "v.h": "#define V 2"}, 3),
        ('#define H "v.h"\n#include H', {"v.h": "#define V 4"}, 4),
        ('/* a\n*/ # /* b */ include \\\n /* c */ "v.h" // d', {"v.h": "#define V 5"}, 5),
        ('#define V 6\n/*\n#include "v.h"\n*/', {"v.h": "/* */ #error no"}, 6),
        ('#include "v.h"', {"v.h": '#ifndef AGAIN\n#define AGAIN\n#include "v.h"\n#else\n#define V 7\n#endif'}, 7),
        ('#include "v.h"\n#include "v.h"', {"v.h": "#pragma once// note\n" + COUNT}, 1),
        ('#include "v.h"\n#include "v.h"', {"v.h": "#ifdef _MSC_VER\n#pragma once\n#endif\n" + COUNT}, 2),
        ('#if 0\n#include "v.h"\n#endif\n#include "v.h"', {"v.h": "#pragma once\n" + COUNT}, 1),
        ('#include "v.h"\n#undef G\n#include "v.h"', {"v.h": f"#ifndef G\n#define G\n{COUNT}#endif"}, 2),
    ],
)
def test_the_right_text_is_included(rt, write, top, files, expected):
    for name, content in files.items():
        write(f"inc/{name}", content)
    out = np.zeros(1, np.int32)
    path = write("k.cl", f"{top}\n__kernel void k(__global int *out) {{ *out = V; }}")
    rt.kernel(path, "k", options="-I inc")(1, None, out).result()
    assert out[0] == expected


@pytest.mark.parametrize("form", ["#ifndef G{n}\n#define G{n}\n{body}\n#endif", "#pragma once\n{body}"])
def test_guarded_headers_that_include_each_other_are_written_once(write, form):
    everything = "".join(f'#include "{n}.h"\n' for n in range(20))
    for n in range(20):
        write(f"{n}.h", form.format(n=n, body=f"{everything}int marker{n};"))
    assert load_source(write("k.cl", everything)).text.count("marker") == 20
